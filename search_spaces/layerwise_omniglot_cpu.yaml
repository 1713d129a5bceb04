# The layerwise network on Omniglot, 20-way, from scratch, on two cores (docs/results.md).
format_version: 1

reference:
  model.backbone: conv4
  model.head: protonet
  model.layers: 3
  model.layer_weights: learned
  model.fusion: embeddings
  model.grid: 3
  model.projection: 512
  model.standardise: true
  model.distance: squared
  model.scale: 25
  pretrain.epochs: 0
  train.episodes: 4500
  train.way: 64
  train.shot: 1
  train.query: 1
  train.lr: 0.01
  train.head_lr_factor: 0.15
  train.weight_decay: 0.025
  eval.way: 20
  eval.shot: 1
  eval.query: 5
  eval.episodes: 600
  eval.pool: 8000
  eval.test_episodes: 10000

search:
  model.backbone: {choice: [conv3, conv4]}
  model.distance: {choice: [cosine, squared]}
  model.scale: {log: [5, 50]}
  train.lr: {log: [0.002, 0.03]}
  train.head_lr_factor: {log: [0.03, 1]}
  train.weight_decay: {log: [0.01, 0.3]}
