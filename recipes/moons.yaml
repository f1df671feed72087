base: tensors
description: A 2-D toy, two moons, whose report shows trajectories and the field

data:
  name: moons
train:
  steps: 2000
