# DN4: each local descriptor of a query against its nearest neighbours in each class.
format_version: 1

reference:
  model.backbone: conv4
  model.head: dn4
  model.neighbours: 3
  model.scale: 30
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, resnet12]}
  model.neighbours: {choice: [1, 3, 5]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [10, 100]}
  train.head_lr_factor: {log: [1, 20]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
