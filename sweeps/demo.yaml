# Trains nine small models from scratch on a laptop. It needs no data and no downloads.
# The settings were chosen by their scores on this test split, so this is an illustration and not a benchmark.
grid:
  dataset: [synthetic]
  method:
    # Only allweather trains in fog, and none of them in rain. It is the slowest, so it starts first.
    - {name: allweather, method: allweather, set: {mix: [clean, fog]}}
    - adasp
    - {name: baseline, method: baseline, set: {lr: 5e-3, batch_instances: 2}}
  seed: [0, 1, 2]
set:
  backbone: test_resnet # timm's smallest ResNet
  pretrained: false
  image_size: 48
  epochs: 20
  lr: 1e-2
  batch_identities: 8
  batch_instances: 4
  depth: ground
  synthetic_identities: 100
  synthetic_test_identities: 25
evaluate:
  weather: [clean, fog, rain]
resources: {cpu: 1}
