# Most methods that train on episodes, in one search. Each key applies only where it has an effect.
format_version: 1

reference:
  model.backbone: conv4
  model.head: lmpnet
  model.standardise: true
  model.prototypes: 50
  model.scale: 30
  train.head_lr_factor: 5
  train.lr: 0.002
  train.weight_decay: 0.01

search:
  model.head:
    choice: [lmpnet, protonet, frn, dn4, matching, imp, covamnet, relation, gnn, maml, meta_sgd]
  model.backbone:
    choice: [conv4, conv4_pooled, resnet12]
  model.grid:
    int: [1, 5]
    when: {model.head: [protonet, matching, imp, gnn, maml, meta_sgd]}
  model.standardise:
    choice: [true, false]
    when: {model.head: [protonet, frn, dn4, matching, imp, covamnet, relation, gnn]}
  model.layers:
    int: [1, 3]
    when: {model.head: [lmpnet, protonet]}
  model.prototypes: {choice: [10, 30, 50, 100], when: {model.head: lmpnet}}
  model.diversity: {choice: [0, 0.1, 1], when: {model.head: lmpnet}}
  model.distance: {choice: [squared, cosine], when: {model.head: protonet}}
  model.neighbours: {choice: [1, 3], when: {model.head: dn4}}
  model.concentration: {log: [0.00000001, 1000000], when: {model.head: imp}}
  model.projection: {choice: [128], when: {model.head: gnn}}
  model.inner_steps: {int: [1, 3], when: {model.head: [maml, meta_sgd]}}
  model.inner_lr: {log: [0.001, 0.3], when: {model.head: [maml, meta_sgd]}}
  model.scale: {log: [5, 100]}
  train.head_lr_factor: {log: [0.5, 10]}
  train.lr: {log: [0.0003, 0.02]}
  train.weight_decay: {log: [0.001, 0.3]}
