base: images
description: The recipe of the zoo's cifar10-flow

data:
  name: cifar10
  flip: true
  augment: false
network:
  name: conv
  width: 64
  depth: 4
train:
  steps: 14000
  batch_size: 64
  lr: 3e-3
  ema: 0.998
  compile: true   # on a CPU, this needs a C++ compiler
eval:
  n: 1024
  every: 14000
trainer:
  precision: bf16-mixed
