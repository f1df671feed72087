description: A flow with straighter paths, for a few steps, from a flow (teacher=MODEL)

teacher: null
method:
  name: reflow
train:            # by default twice the teacher's time, at the teacher's batch size
  lr: 1e-3
sample:
  steps: 4
