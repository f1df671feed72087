base: images
description: Your images at 256 pixels or more, as a flow on a VAE's latents (downloads 335 MB; for a GPU)

data:
  size: 256
  channels: 3
  vae: hf:stabilityai/sd-vae-ft-mse
network:
  name: transformer
  width: 384
  depth: 12
  patch: 2
method:
  prediction: velocity
train:
  minutes: 120
  batch_size: 128
  lr: 1e-3
sample:
  steps: 24
