# After Zhang et al.: each class is a Gaussian, merged from those of its support images.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: variational
  model.standardise: true
  model.kl_weight: 0.1
  model.scale: 10
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, resnet12_wide]}
  model.embedding_size: {choice: [0, 128]}
  model.kl_weight: {log: [0.01, 3]}
  model.scale: {log: [3, 100]}
  train.head_lr_factor: {log: [0.1, 10]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
