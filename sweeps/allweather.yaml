# One model for all weathers against AdaSP, on a laptop. Snow is left out of the mix.
grid:
  dataset: [synthetic]
  method: [allweather, adasp]
  seed: [0, 1, 2]
set:
  weather: mixed
  backbone: resnet18.a1_in1k
  image_size: 64
  epochs: 10
  lr: 1e-3
  batch_identities: 8
  batch_instances: 4
  depth: ground
  synthetic_identities: 150
  synthetic_test_identities: 200
evaluate:
  weather: [clean, fog, rain, snow]
resources: {cpu: 1}
