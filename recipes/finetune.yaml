description: Adapt a flow (init=MODEL) to your data (data.path=...)

init: null        # a run, a zoo name, hf:OWNER/NAME, ...; its size, channels and network are kept
data:
  path: null      # subdirectories are labels, old or new
  augment: auto
method:
  name: flow-matching
  times: logit-normal
  time_mean: -0.4
train:            # the learning rate is 3e-3, or less for a network of over half a million parameters
  steps: 1000
  minutes: 10     # whichever is reached first
  batch_size: 32
  warmup: 20
  decay: 0.7
  layers: null    # such as [body.inner, output]; all by default
  lora: null      # a rank, such as 16
