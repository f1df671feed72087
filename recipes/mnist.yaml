base: images
description: MNIST, downloaded, with the images recipe's settings

data:
  name: mnist
