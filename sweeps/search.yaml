# Trains nine candidates for one epoch, three of them for three epochs, and one for all nine.
grid:
  dataset: [synthetic]
  method: [adasp]
set:
  backbone: resnet18.a1_in1k
  image_size: 64
  epochs: 9
  batch_identities: 8
  batch_instances: 4
  depth: ground
  synthetic_identities: 80
  validation: 20
evaluate:
  weather: [clean, fog]
search:
  space:
    lr: {log_uniform: [1e-4, 3e-3]}
    temperature: {uniform: [0.03, 0.1]}
    positive: {choice: [adasp, sp-h, sp-lh]}
  budget: 9
  batch: 5
  objective: worst
resources: {cpu: 1}
