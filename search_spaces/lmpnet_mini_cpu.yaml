# LMPNet's Conv-64F on miniImageNet, from scratch, within an hour on two cores (docs/results.md).
# A search shares the one pre-training, and varies the episodes that follow it.
format_version: 1

reference:
  data.size: 56
  model.backbone: conv4
  model.mirror: true
  model.head: lmpnet
  model.standardise: true
  model.image_centring: 0.5
  model.prototypes: 100
  model.scale: 50
  pretrain.epochs: 64
  pretrain.batch: 128
  pretrain.first_size: 28
  pretrain.size: 48
  train.episodes: 9000
  train.way: 16
  train.shot: 3
  train.query: 2
  train.size: 52
  train.lr: 0.003
  train.head_lr_factor: 7
  train.weight_decay: 0.01
  eval.episodes: 600
  eval.pool: 4800
  eval.test_episodes: 10000

search:
  model.image_centring: {uniform: [0, 0.8]}
  model.prototypes: {choice: [30, 50, 100]}
  model.scale: {log: [25, 100]}
  train.shot: {int: [1, 5]}
  train.lr: {log: [0.001, 0.01]}
  train.head_lr_factor: {log: [2, 20]}
  train.weight_decay: {log: [0.003, 0.1]}
