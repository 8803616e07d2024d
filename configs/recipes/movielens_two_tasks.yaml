# Two tasks at once. A loved film is also liked, so ESMM models `loved` as P(liked) times P(loved | liked).
# examples/prepare_movielens.py builds the files.
#   jagline train movielens_two_tasks --data ml/train.parquet --valid ml/valid.parquet --test ml/test.parquet --out runs/ml
tasks:
  liked: {weight: 1}
  loved: {weight: 1}
model:
  name: esmm
