# Adaptive Layerwise Prototype Networks: class means on several layers, fused by learned weights.
format_version: 1

reference:
  model.backbone: conv3
  model.head: protonet
  model.standardise: true
  model.layers: 3
  model.layer_weights: learned
  model.fusion: embeddings
  model.grid: 3
  model.projection: 512
  model.distance: cosine
  model.scale: 10
  train.lr: 0.002
  train.head_lr_factor: 1
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv3, conv4_pooled, resnet8, resnet12]}
  model.layers: {int: [2, 3]}
  model.layer_weights: {choice: [learned, searched]}
  model.fusion: {choice: [embeddings, probabilities]}
  model.grid: {int: [1, 5]}
  model.projection:
    choice: [0, 512, 2048]
    when: {model.fusion: probabilities}
  model.distance: {choice: [cosine, squared]}
  model.scale: {log: [5, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.head_lr_factor: {log: [0.5, 30]}
  train.weight_decay: {log: [0.001, 0.3]}
