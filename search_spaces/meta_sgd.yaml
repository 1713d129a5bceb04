# Meta-SGD: MAML with one step, at a learned learning rate for every weight.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: meta_sgd
  model.grid: 5
  model.inner_steps: 1
  model.inner_lr: 0.1
  model.scale: 10
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.width: {choice: [32, 64]}
  model.grid: {int: [1, 5]}
  model.inner_lr: {log: [0.001, 0.3]}
  model.scale: {log: [2, 100]}
  train.head_lr_factor: {log: [1, 20]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
