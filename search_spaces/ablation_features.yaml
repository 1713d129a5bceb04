# Local against global features: 50 gates or one on the descriptors, or one vector for the image.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  model.grid: 0
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.grid: [0, 1]
  model.prototypes: {choice: [50, 1], when: {model.grid: 0}}
