# The TAAC 2026 baseline: HyFormer, with its optimizers and sequence lengths. The folder's schema.json gives the rest.
#   jagline train pcvr --data FOLDER --out runs/pcvr
sequences:
  seq_c: {max_length: 512}
  seq_d: {max_length: 512}
embedding:
  dim: 64
  optimizer: {name: adagrad, lr: 0.05}
  # Large tables memorise their rows in one pass, so they start each epoch afresh.
  reinitialize_above: 10000
model:
  name: hyformer
  width: 64
  blocks: 2
  attention_heads: 4
  hidden: [64]
train:
  batch_size: 256
  optimizer: {name: adamw, lr: 0.0001}
  clip_norm: 1
  patience: 5
