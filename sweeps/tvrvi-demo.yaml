# TVRVI and the paper's four ablations on a laptop. It trains its own view parser, on the masks that synthetic has.
grid:
  dataset: [synthetic]
  method:
    - tvrvi
    - {name: no-local, method: tvrvi, set: {local: none}}
    - {name: random-crops, method: tvrvi, set: {local: crops}}
    - {name: random-embedding, method: tvrvi, set: {view_embedding: random}}
    - {name: alpha-0, method: tvrvi, set: {alpha: 0}}
set:
  backbone: resnet18.a1_in1k
  image_size: 64
  epochs: 6
  lr: 1e-3
  depth: ground
  synthetic_identities: 150
  synthetic_test_identities: 200
  parser_width: 16
  parser_size: 64
  parser_epochs: 14
  parser_lr: 2e-3
resources: {cpu: 1}
