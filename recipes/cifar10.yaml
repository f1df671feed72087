# RealUID's teacher (arXiv 2509.22459). torchcfm's setup (arXiv 2302.00482) has train.batch_size=128 and train.ema=0.9999.
# Published: FID 3.57 with 100 steps, 50,000 samples against the training set. Not yet reproduced here.
description: The published CIFAR-10 flow, for GPUs (not yet reproduced)

data:
  name: cifar10
  holdout: 0
  flip: true
  labels: false
network:          # 35,746,307 parameters
  name: unet
  widths: [128, 256, 256, 256]
  depth: 2
  attention: [1]  # at 16×16, and in the middle
  head_width: 64
  dropout: 0.1
train:
  steps: 400000
  batch_size: 256
  optimizer: adamw
  lr: 2e-4
  betas: [0.9, 0.999]
  warmup: 5000
  decay: 0
  clip: 1
  ema: 0.999
  save_every: 20000
sample:
  solver: euler
  steps: 100
eval:
  features: inception
  n: 50000
  every: 40000
trainer:
  precision: 32
