# jagline train benchmarks/criteo_shaped.yaml --data ROWS.parquet --out RUN
data:
  label: label
  valid_ratio: 0
features:
  I*: {type: number, buckets: 0}
  C*: {type: id}
embedding:
  dim: 16
  encoding: identity
  size: 400000
  optimizer: {name: adagrad, lr: 0.02}
model:
  name: deepfm
  hidden: [256, 128]
train:
  batch_size: 4096
  epochs: 1
