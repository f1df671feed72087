description: Your images (data.path=DIRECTORY, a zip or an .npz), with settings sized for the device, the data and the budget

data:
  name: images
  path: null      # subdirectories are labels
  size: auto      # the original size: at most 64 on a CPU, and 256 or 512 on a GPU
  flip: false     # mirroring suits most photographs, but not text or digits
  augment: auto
network:
  name: conv
  width: auto     # with a given width, the other `auto` keys take their CPU values
  depth: auto
  blocks: auto
method:
  name: flow-matching
  prediction: data
  times: logit-normal
  time_mean: -0.4 # shifts training toward high noise levels
train:
  minutes: 10
  batch_size: auto
  lr: auto
  decay: 0.7
sample:
  solver: multistep
  steps: auto
eval:
  features: auto
