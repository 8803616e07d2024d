# Frappe_x1 past validation AUC 0.98 in seconds: a small MLP, and rates that fall to zero. `frappe` scores higher.
#   jagline train frappe_quick --data frappe/train.parquet --valid frappe/valid.parquet --out runs/quick
data:
  label: label
features:
  "*": {type: id}
embedding:
  dim: 24
  min_count: 1
  unseen_rate: 0
  init_range: [-0.0002, 0.0002]
  l2: 0.1
  l2_scope: table
  optimizer: {name: adam, lr: 0.001}
model:
  name: mlp
  hidden: [128, 64]
  batch_norm: true
train:
  batch_size: 2048
  epochs: 6
  optimizer: {name: adam, lr: 0.01}
  clip_norm: 10
  decay: linear
  decay_to: 0
  patience: null
