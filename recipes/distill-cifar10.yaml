# RealUID's first stage (arXiv 2509.22459). The teacher is a run of the cifar10 recipe.
# Published one-step FID, 50,000 samples against the training set: 2.23, and 2.58 with method.objective=uid.
# With a class-conditional teacher the paper uses alpha 0.98 and beta 0.96. Not yet reproduced here.
description: The published RealUID setup for CIFAR-10, for GPUs (not yet reproduced)

teacher: null
method:
  name: distillation
  objective: {name: realuid, alpha: 0.92, beta: 0.94}
  fake_steps: 5
  fake_lr: 3e-5
  fake_init: random
  clamp: false
  ema_decays: [0.9996, 0.9999]
  times: uniform
  warm_start: 0
  grain: 0
  modes: 0
train:
  steps: 133333
  batch_size: 256
  optimizer: adamw
  lr: 3e-5
  betas: [0, 0.999]
  warmup: 500
  decay: 0
  clip: 3.2552e-4  # 1 on a loss summed over 3×32×32 values; flowzoo's losses are means
  ema: 0.999
  save_every: 5000
eval:
  features: inception
  n: 50000
  every: 5000
trainer:
  precision: 32    # The loss is a difference of two similar errors.
