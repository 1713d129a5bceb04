# Prototypical Networks: one class mean on the last layer.
format_version: 1

reference:
  model.backbone: conv4_pooled
  model.head: protonet
  model.grid: 5
  model.distance: squared
  model.scale: 30
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.backbone: {choice: [conv4_pooled, conv4, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.distance: {choice: [squared, cosine]}
  model.standardise: {choice: [false, true]}
  model.scale: {log: [5, 100]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
