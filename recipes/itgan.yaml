description: IT-GAN on your table (data.path=FILE), with γ = 0

data:
  name: table
  path: null
  target: null    # the column whose prediction chooses the best model; without it, detection does
  numbers: modes
network:
  name: gated
method:
  name: it-gan
  gamma: 0
train:
  steps: 6000
  batch_size: 512
  optimizer: adamw
  lr: 2e-3
  betas: [0.5, 0.9]
  clip: null
  ema: 0.99
