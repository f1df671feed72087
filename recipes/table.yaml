description: Your table (data.path=FILE as CSV, TSV, Parquet or Excel), until the validation loss plateaus

data:
  name: table
  path: null
  target: null    # a column to predict, for the utility score
  min_count: null # 5 unless set: rarer categories never reach the model
  columns: null   # such as {zip: code, notes: drop}; `flowzoo data inspect FILE` shows what is inferred
network:
  name: residual
  dropout: 0.15
train:
  plateau: 0.02
  batch_size: 1024
  lr: 1e-2
  weight_decay: 0.1
  warmup: 20
  decay: 0.5
