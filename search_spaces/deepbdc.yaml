# Meta DeepBDC: ProtoNet on the Brownian distance covariance of a feature map's channels.
format_version: 1

reference:
  model.backbone: conv4
  model.head: deepbdc
  model.distance: cosine
  model.scale: 20
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4, resnet12]}
  model.embedding_size: {choice: [0, 32, 128]}
  model.distance: {choice: [cosine, squared]}
  model.scale: {log: [5, 1000]}
  train.head_lr_factor: {log: [1, 20]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
