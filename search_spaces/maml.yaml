# MAML: the backbone and a linear classifier take a few gradient steps on each support set.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: maml
  model.grid: 5
  model.inner_steps: 2
  model.inner_lr: 0.1
  model.scale: 10
  model.learn_scale: false
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.width: {choice: [32, 64]}
  model.grid: {int: [1, 5]}
  model.inner_steps: {int: [1, 5]}
  model.inner_lr: {log: [0.001, 0.3]}
  model.first_order: {choice: [false, true]}
  model.scale: {log: [2, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
