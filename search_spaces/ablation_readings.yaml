# The layerwise thesis under both interpretations of its fusion and sizes. conv3_wide is for GPUs.
format_version: 1

reference:
  model.backbone: conv3
  model.head: protonet
  model.standardise: true
  model.layers: 3
  model.fusion: probabilities
  model.grid: 3
  model.distance: cosine
  model.scale: 10
  model.projection: 2048
  train.head_lr_factor: 1
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.backbone: [conv3, conv3_wide]
  model.fusion: [probabilities, embeddings]
  # Wide blocks are pooled globally, and are projected only to be added.
  model.grid: {choice: [1], when: {model.backbone: conv3_wide}}
  model.projection: {choice: [0], when: {model.backbone: conv3_wide, model.fusion: probabilities}}
