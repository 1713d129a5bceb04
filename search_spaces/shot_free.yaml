# After Ravichandran et al.: prototypes fitted in a lifted space, and training that favors no shot.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: shot_free
  model.standardise: true
  model.embedding_size: 256
  model.scale: 10
  model.inner_steps: 5
  model.inner_lr: 0.01
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, resnet12_wide]}
  model.embedding_size: {choice: [128, 256, 1024]}
  model.scale: {log: [3, 30]}
  model.inner_lr: {log: [0.001, 0.3]}
  train.head_lr_factor: {log: [0.1, 10]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
