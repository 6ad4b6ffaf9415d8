grid:
  dataset: [cars]
  method: [{name: baseline, method: baseline, set: {backbone: test_efficientnet}}, small.py]
set: {weather: fog, depth: ground, pretrained: false, image_size: 32, epochs: 2, batch_identities: 3, batch_instances: 2}
evaluate: {weather: [clean, fog]}
