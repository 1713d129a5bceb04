# The number of prototypes, as in LMPNet's paper.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.prototypes: [30, 50, 75, 100]
