# Relation Network: a learned comparison of a class's mean map with a query's.
format_version: 1

reference:
  model.backbone: conv4
  model.head: relation
  model.scale: 30
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, resnet12]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [10, 300]}
  train.head_lr_factor: {log: [0.3, 5]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
