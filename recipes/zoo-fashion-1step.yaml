base: distill
description: The recipe of the zoo's fashion-mnist-1step

teacher: fashion-mnist-flow
train:
  steps: 7000
