# Infinite Mixture Prototypes: ProtoNet, with more clusters for a class whose support has high variance.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: imp
  model.grid: 5
  model.concentration: 0.00001
  model.scale: 30
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, conv4, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.concentration: {log: [0.00000001, 1000000]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [5, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
