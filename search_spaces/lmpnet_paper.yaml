# LMPNet as its paper states it, with nothing searched. Expect the prototypes to collapse
# (docs/models.md). The paper gives no training length: set train.episodes or --time.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.prototypes: 50
  model.gates: paper
  model.reduce: sum
  model.scale: 1
  model.learn_scale: false
  pretrain.epochs: 0
  train.way: 5
  train.query: 15
  train.augment: none
  train.optimizer: adamw
  train.lr: 0.001
  train.head_lr_factor: 1
  train.schedule: step
  train.decay: 0.05
  train.decay_every: 100000
  eval.test_episodes: 10000
