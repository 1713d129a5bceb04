# Layerwise prototypes on miniImageNet, from scratch, within an hour on two cores (docs/results.md).
# A search shares the one pre-training, and varies the episodes that follow it.
format_version: 1

reference:
  data.size: 56
  model.backbone: resnet8
  model.width: 32
  model.mirror: true
  model.head: protonet
  model.layers: 3
  model.layer_weights: learned
  model.fusion: probabilities
  model.grid: 3
  model.standardise: true
  model.distance: cosine
  model.scale: 13
  model.learn_scale: false
  pretrain.epochs: 44
  pretrain.batch: 128
  pretrain.first_size: 28
  pretrain.size: 48
  train.episodes: 900
  train.way: 16
  train.shot: 3
  train.query: 2
  train.size: 56
  train.lr: 0.0004
  train.head_lr_factor: 25
  train.weight_decay: 0.01
  eval.episodes: 600
  eval.pool: 4800
  eval.test_episodes: 10000

search:
  model.layers: {int: [2, 4]}
  model.grid: {int: [1, 3]}
  model.scale: {log: [5, 30]}
  train.shot: {int: [1, 5]}
  train.lr: {log: [0.0001, 0.003]}
  train.head_lr_factor: {log: [5, 100]}
  train.weight_decay: {log: [0.003, 0.1]}
