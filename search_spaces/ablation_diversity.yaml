# Two remedies for prototype collapse: sparse gate initialization, and a similarity penalty.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.gates: [sharp, paper]
  model.diversity: [0, 0.1, 1]
