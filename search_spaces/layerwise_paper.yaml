# The layerwise thesis as it is written, with nothing searched. It states no optimiser, so these
# are ProtoNet's settings; nor a training length: set train.episodes or --time.
# Its Omniglot figures are for --set eval.way=20, on images prepared with --size 64.
format_version: 1

reference:
  model.backbone: conv3
  model.head: protonet
  model.layers: 3
  model.layer_weights: learned
  model.fusion: probabilities
  model.grid: 4
  model.projection: 2048
  model.distance: squared
  model.reduce: sum
  model.scale: 1
  model.learn_scale: false
  pretrain.epochs: 0
  train.query: 5
  train.augment: none
  train.optimizer: adamw
  train.lr: 0.001
  train.head_lr_factor: 1
  train.schedule: step
  train.decay: 0.5
  train.decay_every: 2000
