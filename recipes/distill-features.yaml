# The warm start of `distill`, then the Fréchet loss and the Sinkhorn drift against the teacher's real data.
base: distill
description: A one-step generator that matches real data in a frozen network's features (teacher=MODEL)

method:
  objective: [frechet, sinkhorn]
  warm_start: 0.4
train:
  lr: 2e-4
