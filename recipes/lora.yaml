description: LoRA for Stable Diffusion 3 or FLUX (init=hf:OWNER/NAME) on your captioned images (data.path=DIRECTORY)

init: null
data:
  path: null
  size: 512
  captions: null  # by default .txt files or metadata; or one text for all, such as "a photo of sks dog"
  holdout: 0
method:
  name: flow-matching
  times: logit-normal
  time_mean: -0.5 # shifted toward high noise levels, like their sampling schedule
train:
  steps: 1000
  batch_size: 4
  micro_batch: 1
  lora: 16
  optimizer: adamw
  lr: 1e-4
  decay: 0.3
  ema: 0.99
  compile: false
eval: null
