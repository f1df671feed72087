description: A 2-D toy, two moons, whose report shows trajectories and the field
seed: 0
init:
teacher:
data:
  name: moons
  path:
  holdout:
  size:
  channels:
  vae:
  fit:
  flip:
  labels:
  text_encoder:
  captions:
  max_tokens:
  drop_worst:
  values:
  target:
  columns:
  min_count:
  numbers:
  header:
  sheet:
  decimal:
  encoding:
network:
  name: mlp
  width: 8
  depth: 1
  dropout: 0.0
method:
  name: flow-matching
  path: straight
  prediction: velocity
  interval:
  coupling: independent
  times: uniform
  time_mean: 0.0
  time_std: 1.0
  condition_dropout: 0.1
train:
  steps: 10
  minutes:
  plateau:
  batch_size: 16
  micro_batch:
  optimizer: muon
  lr: 0.003
  layers:
  lora:
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
  warmup: 0
  decay: 0.0
  clip: 1.0
  ema: 0.999
  compile:
  save_every:
  keep: 3
sample:
  solver: multistep
  steps:
  guidance:
eval:
  features:
  weights:
  n: 32
  scorer:
  every: 10
trainer:
  accelerator: cpu
sweep:
