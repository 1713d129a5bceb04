# Linear heads on the frozen features of pretrained networks: the space for a few labelled photos.
# The `finetune` space also trains the backbone.
format_version: 1

reference:
  model.backbone: timm/vit_small_patch14_dinov2.lvd142m
  model.frozen: true
  model.head: lda
  model.pooling: by_head
  model.distance: cosine
  model.prototypes: 10
  # These apply only if there is something to train.
  train.episodes: 150
  train.lr: 0.00001
  train.head_lr_factor: 100
  train.weight_decay: 0.01
  eval.episodes: 100
  eval.pool: 2000
  eval.test_episodes: 2000

search:
  # The planner admits backbones, and then input sizes, in this order while the time allows.
  model.backbone:
    choice:
      - timm/vit_small_patch14_dinov2.lvd142m
      - timm/vit_base_patch14_reg4_dinov2.lvd142m
      - timm/vit_base_patch16_siglip_224.webli
      - timm/convnext_tiny.fb_in22k
      # A concatenation reuses the features of its networks.
      - timm/vit_small_patch14_dinov2.lvd142m+timm/vit_base_patch14_reg4_dinov2.lvd142m
      - timm/vit_small_patch14_dinov2.lvd142m+timm/convnext_tiny.fb_in22k
      - timm/vit_base_patch14_reg4_dinov2.lvd142m+timm/vit_base_patch16_siglip_224.webli
      - timm/vit_small_patch14_dinov2.lvd142m+timm/vit_base_patch14_reg4_dinov2.lvd142m+timm/convnext_tiny.fb_in22k
  model.input_size:
    choice: [0, 308]
    when: {model.backbone: timm/vit_small_patch14_dinov2.lvd142m}
  model.head: {choice: [lda, linear]}
  model.shrinkage:
    log: [0.3, 3]
    when: {model.head: lda}
  model.l2_penalty:
    log: [0.01, 0.3]
    when: {model.head: linear}
