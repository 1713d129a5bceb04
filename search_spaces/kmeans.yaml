# LMPNet's ablation: a backbone trained by supervised classification, and k-means for the prototypes.
# It has no episodic training, so the time budget goes to pre-training.
format_version: 1

reference:
  model.backbone: conv4
  model.frozen: true
  model.head: kmeans
  model.prototypes: 50
  model.inner_steps: 5
  model.learn_scale: false
  pretrain.classifier: cosine

search:
  model.backbone: {choice: [conv4, resnet12]}
  model.prototypes: {choice: [10, 30, 50, 75, 100]}
  model.inner_steps: {choice: [1, 5, 10]}
