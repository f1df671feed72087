description: A one-step generator from a table's flow (teacher=MODEL); `distill` chooses it for such a teacher

teacher: null
method:
  name: table-distillation
train:            # by default twice the teacher's time, at the teacher's batch size
  lr: 5e-3
  decay: 0.7
  ema: 0.99
