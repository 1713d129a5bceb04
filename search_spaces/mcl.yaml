# MCL-Katz: the centrality of a class in a random walk between query and support descriptors.
format_version: 1

reference:
  model.backbone: conv4
  model.head: mcl
  model.grid: 5
  model.standardise: true
  model.scale: 20
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, conv4_pooled, resnet12_wide]}
  model.grid: {int: [3, 7]}
  model.standardise: {choice: [true, false]}
  model.scale: {log: [5, 60]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
