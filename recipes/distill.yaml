description: A one-step generator from a flow (teacher=MODEL)

teacher: null
method:
  name: distillation
  objective: sid  # or dmd, uid, realuid
train:            # by default twice the teacher's time, at the teacher's batch size
  lr: 1.5e-4      # of the generator, after the warm start
  warmup: 20
  ema: 0.99
