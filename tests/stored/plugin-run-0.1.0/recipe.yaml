description: Your images (data.path=FOLDER, a zip or an .npz), with settings that suit a CPU
seed: 0
init:
teacher:
data:
  name: digits
  flip: false
network:
  name: mlp
  width: 4
  depth: 1
  dropout: 0.0
method:
  name: early
  path: straight
  prediction: velocity
  interval:
  coupling: independent
  times: uniform
  time_mean: 0.0
  time_std: 1.0
  condition_dropout: 0.1
train:
  steps: 2
  minutes:
  plateau:
  batch_size: 32
  micro_batch:
  optimizer: muon
  lr: 0.003
  layers:
  lora:
  betas:
  - 0.9
  - 0.99
  weight_decay: 0.0
  warmup: 50
  decay: 0.7
  clip: 1.0
  ema: 0.999
  compile:
  save_every:
  keep: 3
sample:
  solver: multistep
  steps: 1
  guidance:
eval:
trainer:
  limit_val_batches: 0
  num_sanity_val_steps: 0
sweep:
