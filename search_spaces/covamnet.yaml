# CovaMNet: a query's local descriptors against each class's covariance.
format_version: 1

reference:
  model.backbone: conv4
  model.head: covamnet
  model.scale: 10
  train.head_lr_factor: 20
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, resnet12]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [1, 100]}
  train.head_lr_factor: {log: [1, 50]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
