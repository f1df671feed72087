# RealUID's teacher for distill-celeba. It has no published score of its own.
base: cifar10
description: A CelebA flow at 64×64, for GPUs (never run in full)

data:
  name: celeba
  size: 64
network:
  attention: [2]
train:
  steps: 240000  # the step of the published teacher
  lr: 4e-5
