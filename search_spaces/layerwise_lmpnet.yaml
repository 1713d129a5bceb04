# A combination of both papers: LMPNet heads on several layers, fused by learned weights.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  model.layers: 3
  model.layer_weights: learned
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, conv3, resnet12]}
  model.prototypes: {choice: [10, 30, 50, 75, 100]}
  model.image_centring: {choice: [0, 0.5]}
  model.diversity: {choice: [0, 0.1, 1]}
  model.layers: {int: [2, 3]}
  model.layer_weights: {choice: [learned, equal, searched]}
  model.scale: {log: [10, 100]}
  train.head_lr_factor: {log: [1, 20]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
