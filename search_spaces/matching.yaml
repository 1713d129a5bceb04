# Matching Networks: attention over the support images, with or without full context embeddings.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: matching
  model.context: false
  model.grid: 5
  model.scale: 10
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, conv4, resnet12_wide]}
  model.context: {choice: [false, true]}
  model.grid: {int: [1, 5]}
  model.projection: {choice: [128, 256], when: {model.context: true}}
  model.inner_steps: {int: [1, 5], when: {model.context: true}}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [5, 100]}
  train.head_lr_factor: {log: [0.3, 10]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
