# Frappe_x1 with FinalMLP, tuned on the validation rows from the BARS settings. examples/prepare_frappe.py builds the files.
#   jagline train frappe --data frappe/train.parquet --valid frappe/valid.parquet --test frappe/test.parquet --out runs/frappe
data:
  label: label
features:
  "*": {type: id}
embedding:
  dim: 32
  min_count: 1
  unseen_rate: 0
  init_range: [-0.0002, 0.0002]
  l2: 0.1
  l2_scope: table
  optimizer: {name: adam, lr: 0.001}
model:
  name: finalmlp
  hidden: [200]
  second_hidden: [100]
  dropout: 0.4
  batch_norm: true
  first_context: [user]
  second_context: [item]
  gate_hidden: [100]
  fusion_heads: 5
train:
  batch_size: 4096
  epochs: 24
  optimizer: {name: adam, lr: 0.002}
  clip_norm: 10
  decay: cosine
  decay_to: 0
  patience: null
