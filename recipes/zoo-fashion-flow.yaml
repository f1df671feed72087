base: fashion-mnist
description: The recipe of the zoo's fashion-mnist-flow

data:
  augment: false
network:
  width: 48
train:
  steps: 14000
  batch_size: 64
  ema: 0.998
