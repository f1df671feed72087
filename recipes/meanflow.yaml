description: One or a few steps with no teacher, on your images (data.path=...; for arrays, network.name=mlp)

data:
  path: null
network:
  name: conv
method:
  name: mean-flow
train:
  minutes: 10
  batch_size: 64
  lr: 2e-3
