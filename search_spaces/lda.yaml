# Plain classification, then shrunk linear discriminant analysis on each support set.
# No episode trains it, so the time goes to pre-training.
format_version: 1

reference:
  model.backbone: conv4
  model.frozen: true
  model.head: lda
  model.grid: 3

search:
  model.backbone: {choice: [conv4, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.shrinkage: {log: [0.1, 10]}
