base: moons
description: A 2-D toy, one Gaussian to two of unequal weight

data:
  name: two-gaussians
