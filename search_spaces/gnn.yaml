# The few-shot GNN: labels propagate to a query along learned edges.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: gnn
  model.grid: 3
  model.projection: 128
  model.scale: 10
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, conv4, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.projection: {choice: [0, 64, 128]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [3, 50]}
  train.head_lr_factor: {log: [0.1, 3]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
