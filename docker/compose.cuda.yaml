# On top of compose.yaml, this gives each node one GPU.
services:
  node0:
    image: flowzoo:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  node1:
    image: flowzoo:cuda
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
