# Learned prototypes against k-means, from the same pre-trained backbone.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.head: [lmpnet, kmeans]
  model.frozen: {choice: [true], when: {model.head: kmeans}}
  model.standardise: {choice: [false], when: {model.head: kmeans}}
  model.learn_scale: {choice: [false], when: {model.head: kmeans}}
