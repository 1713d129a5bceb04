# Light fine-tuning of DINOv2-small's norm layers, against leaving it frozen. It needs a GPU, or hours.
format_version: 1

reference:
  model.backbone: timm/vit_small_patch14_dinov2.lvd142m
  model.frozen: true
  model.tuned_weights: norms
  model.head: lda
  train.episodes: 50
  train.lr: 0.001
  eval.episodes: 100
  eval.pool: 2000
  eval.test_episodes: 2000

grid:
  model.frozen: {choice: [true, false]}
  train.lr:
    choice: [0.0001, 0.001, 0.01]
    when: {model.frozen: false}
