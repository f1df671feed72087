description: IT-GAN(L), which moves samples away from the real rows

base: itgan
method:
  gamma: -0.1
