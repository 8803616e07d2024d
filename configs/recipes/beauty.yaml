# SASRec on Amazon Beauty, twice as wide as the default. It holds nothing out, so every user's last event is trained on.
#   jagline train beauty --events beauty/train.parquet --test beauty/test.parquet --out runs/beauty
data:
  valid_ratio: 0
events:
  user: user_id
  item: item_id
  time: time
embedding:
  dim: 128
model:
  name: sasrec
train:
  epochs: 30
