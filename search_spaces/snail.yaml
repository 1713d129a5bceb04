# SNAIL: attention and causal convolutions over the sequence of the support. The way is fixed.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: snail
  model.standardise: true
  model.scale: 1
  train.head_lr_factor: 0.1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, resnet12]}
  model.scale: {log: [0.3, 10]}
  train.head_lr_factor: {log: [0.02, 1]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
