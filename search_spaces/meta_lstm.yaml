# The Meta-Learner LSTM: a learned update rule trains a network on each support set. The way is fixed.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.width: 32
  model.head: meta_lstm
  model.grid: 1
  model.inner_steps: 2
  model.scale: 30
  model.learn_scale: false
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.grid: {int: [1, 5]}
  model.inner_steps: {int: [1, 8]}
  model.scale: {log: [5, 100]}
  train.head_lr_factor: {log: [0.1, 10]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
