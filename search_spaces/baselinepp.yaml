# Baseline++: supervised classification with a cosine classifier, then a new one for each support set.
# It has no episodic training, so the time budget goes to pre-training.
format_version: 1

reference:
  model.backbone: conv4
  model.frozen: true
  model.head: baselinepp
  model.grid: 3
  model.scale: 10
  model.learn_scale: false
  model.inner_steps: 20
  model.inner_lr: 0.1
  pretrain.classifier: cosine

search:
  model.backbone: {choice: [conv4, resnet12_wide]}
  model.grid: {int: [1, 5]}
  model.scale: {log: [2, 30]}
  model.inner_steps: {choice: [5, 20, 100]}
  model.inner_lr: {log: [0.001, 0.3]}
