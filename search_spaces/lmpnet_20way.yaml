# LMPNet on 20-way episodes, in training and in evaluation.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  train.lr: 0.002
  train.weight_decay: 0.01
  eval.way: 20

search:
  model.prototypes: {choice: [30, 50, 75, 100]}
  model.scale: {log: [10, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
