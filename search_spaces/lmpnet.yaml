# LMPNet: gated local prototypes, on one layer or several.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  model.layers: 1
  model.layer_weights: learned
  model.scale: 30
  train.lr: 0.004
  train.head_lr_factor: 5
  train.weight_decay: 0.01

# A step costs about as much as Conv-4's, and the network learns more from each.
small_budget_reference:
  model.backbone: resnet8
  model.width: 32

search:
  model.backbone: {choice: [conv4, resnet8, resnet12]}
  model.prototypes: {choice: [10, 30, 50, 75, 100]}
  model.image_centring: {choice: [0, 0.5]}
  model.diversity: {choice: [0, 0.1, 1]}
  model.layers: {int: [1, 3]}
  model.layer_weights:
    choice: [learned, searched]
    when: {model.layers: [2, 3]}
  model.scale: {log: [10, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.head_lr_factor: {log: [1, 20]}
  train.weight_decay: {log: [0.001, 0.3]}
