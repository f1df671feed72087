# RealUID on CelebA at 64×64 (arXiv 2509.22459). The teacher is a run of the celeba recipe. Not yet reproduced here.
# The published FID of 0.89 is of samples saved as JPEG, against the authors' own crop, so `eval` does not reproduce it.
base: distill-cifar10
description: The published RealUID setup for CelebA, for GPUs (not yet reproduced)

method:
  objective: {alpha: 0.90, beta: 0.88}
  fake_lr: 5e-6
train:
  steps: 266667
  batch_size: 64
  lr: 5e-6
  clip: 8.138e-5  # 1 on a loss summed over 3×64×64 values
