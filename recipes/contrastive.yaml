description: A contrastive image–text model of your captioned images (data.path=DIRECTORY), to score and guide with

data:
  name: images
  path: null
  captions: null  # by default .txt files or metadata; or templates, such as "a photo of a {label}"
  text_encoder: hf:sentence-transformers/all-MiniLM-L6-v2
network:
  name: towers
  image: resnet18.a1_in1k
method:
  name: contrastive
train:
  minutes: 10
  batch_size: 64
  optimizer: adamw
  lr: 1e-3
  decay: 0.7
  ema: 0.99
