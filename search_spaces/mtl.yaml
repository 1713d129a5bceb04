# Meta-transfer learning: episodes train a scale and a shift for each kernel of a frozen backbone.
format_version: 1

reference:
  model.backbone: conv4
  model.frozen: true
  model.head: mtl
  model.grid: 3
  model.standardise: true
  model.scale: 3
  model.inner_steps: 10
  model.inner_lr: 0.5
  pretrain.classifier: cosine
  train.lr: 0.01

search:
  model.backbone: {choice: [conv4, conv4_pooled, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.hard_tasks: {choice: [true, false]}
  model.inner_steps: {choice: [5, 10, 20]}
  model.inner_lr: {log: [0.1, 2]}
  model.scale: {log: [1, 30]}
  train.lr: {log: [0.0003, 0.03]}
