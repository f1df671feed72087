description: Your float arrays of shape (N, ...) (data.path=FILE.npz), with optional labels or conditions

data:
  name: tensors
  path: null      # arr_0 holds the examples; arr_1 integer or text labels, or float conditions
network:
  name: mlp
train:
  steps: 5000
  batch_size: 256
  lr: 3e-3
sample:
  solver: multistep
