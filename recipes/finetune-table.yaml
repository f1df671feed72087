base: table
description: Adapt a table's flow (init=MODEL) to new rows; `finetune` chooses it for such a model

init: null
network: null
train:
  lr: 3e-3
