description: Handwritten digits in about a minute, with no download

data:
  name: digits
network:
  name: mlp
  width: 128
train:
  steps: 3000
  batch_size: 256
  lr: 3e-3
