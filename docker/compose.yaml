# Two nodes on one host's CPUs. See docs/containers.md.
name: flowzoo

x-node: &node
  image: flowzoo:cpu
  pull_policy: never
  user: ${RUN_AS:-1000}
  command: >-
    torchrun --nnodes 2 --nproc-per-node 1 --master-addr node0 --master-port 29500
    -m flowzoo train ${TRAIN:-quickstart --out runs/two-nodes}
  volumes:
    - ${WORKSPACE:?Set it to the absolute path of a folder for data and runs}:/workspace
    - cache:/cache
  shm_size: 2gb
  # Longer than torchrun's own wait below, so that Docker does not kill a rank that is saving.
  stop_grace_period: 2m

x-environment: &environment
  TORCH_ELASTIC_SHUTDOWN_TIMEOUT: 110  # Otherwise torchrun kills its ranks 30 s after a signal.

services:
  node0:
    <<: *node
    environment:
      <<: *environment
      PET_NODE_RANK: 0  # torchrun's --node-rank
  node1:
    <<: *node
    environment:
      <<: *environment
      PET_NODE_RANK: 1

volumes:
  cache:
