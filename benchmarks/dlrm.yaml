# The shape of MLPerf's DLRM-DCNv2, with one-hot features and tables that fit one GPU.
data:
  label: label
  valid_ratio: 0
features:
  I*: {type: number, buckets: 0}
  C*: {type: id}
embedding:
  dim: 128
  encoding: identity
  size: 400000
  optimizer: {name: adagrad, lr: 0.005}
model:
  name: dcnv2
  cross_layers: 3
  cross_rank: 512
  hidden: [1024, 1024, 512, 256]
train:
  epochs: 1
  precision: bf16
