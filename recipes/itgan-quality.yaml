description: IT-GAN(Q), which raises the real rows' density

base: itgan
method:
  gamma: 0.05
