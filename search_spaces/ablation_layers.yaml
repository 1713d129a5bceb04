# The layerwise network on one layer against several, with learned or equal weights.
format_version: 1

reference:
  model.backbone: conv3
  model.head: protonet
  model.standardise: true
  model.layers: 3
  model.layer_weights: learned
  model.grid: 3
  model.distance: cosine
  model.scale: 10
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.layers: [1, 2, 3]
  model.layer_weights: {choice: [learned, equal], when: {model.layers: [2, 3]}}
