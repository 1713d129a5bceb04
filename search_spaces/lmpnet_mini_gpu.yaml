# LMPNet on the ResNet-12 of most few-shot papers, for miniImageNet on one GPU (docs/results.md).
# A search shares the one pre-training, and varies the episodes that follow it.
format_version: 1

reference:
  model.backbone: resnet12_wide
  model.mirror: true
  model.head: lmpnet
  model.standardise: true
  model.image_centring: 0.5
  model.prototypes: 50
  model.scale: 30
  pretrain.epochs: 100
  pretrain.batch: 256
  pretrain.first_size: 48
  pretrain.size: 72
  train.episodes: 4000
  train.way: 16
  train.shot: 3
  train.query: 4
  train.size: 80
  train.lr: 0.0003
  train.head_lr_factor: 30
  train.weight_decay: 0.05
  eval.episodes: 600
  eval.pool: 9600
  eval.test_episodes: 10000

search:
  model.image_centring: {uniform: [0, 0.8]}
  model.prototypes: {choice: [10, 30, 50, 100]}
  model.layers: {int: [1, 2]}
  model.scale: {log: [10, 100]}
  train.shot: {int: [1, 5]}
  train.lr: {log: [0.00003, 0.003]}
  train.head_lr_factor: {log: [3, 100]}
