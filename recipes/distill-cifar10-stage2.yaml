# RealUID's second stage: the generator starts from the first stage's best model (init=RUN), and the fake
# field from the teacher again. Published FID: 1.91, at EMA decay 0.9999. With classes: alpha 0.94 and beta 1.0.
# The length below is flowzoo's choice. Not yet reproduced here.
base: distill-cifar10
description: RealUID's low-learning-rate second stage (teacher=MODEL init=RUN), for GPUs (not yet reproduced)

init: FIRST_STAGE_RUN
method:
  objective: {alpha: 0.92, beta: 0.86}
  fake_lr: 1e-5
  fake_init: teacher
train:
  steps: 20000
  lr: 1e-5
  warmup: 1
eval:
  every: 1000
