# layerwise_lmpnet against lmpnet and layerwise, all from the same pre-trained backbone.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  model.layers: 3
  model.distance: cosine
  train.lr: 0.002
  train.weight_decay: 0.01

grid:
  model.head: [lmpnet, protonet]
  model.layers: {choice: [3, 1], when: {model.head: lmpnet}}
  # The rest of the layerwise space's reference.
  model.fusion: {choice: [embeddings], when: {model.head: protonet}}
  model.grid: {choice: [3], when: {model.head: protonet}}
  model.projection: {choice: [512], when: {model.head: protonet}}
  model.scale: {choice: [10], when: {model.head: protonet}}
  train.head_lr_factor: {choice: [1], when: {model.head: protonet}}
