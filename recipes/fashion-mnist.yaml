base: images
description: Fashion-MNIST, downloaded, with the images recipe's settings

data:
  name: fashion-mnist
