# Feature Map Reconstruction Networks: ridge regression from a class's descriptors to a query's.
format_version: 1

reference:
  model.backbone: conv4
  model.head: frn
  model.scale: 30
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, conv4_pooled, resnet12_wide]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [10, 1000]}
  train.head_lr_factor: {log: [1, 20]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
