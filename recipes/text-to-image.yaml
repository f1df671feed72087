base: images
description: Your captioned images (data.path=DIRECTORY), as a flow that takes prompts

data:
  labels: false
  captions: null  # by default .txt files or metadata; or templates, such as "a photo of a {label}"
  text_encoder: hf:sentence-transformers/all-MiniLM-L6-v2
network:
  name: transformer
  fusion: one-stream
sample:
  guidance: 2
