"""Finding and loading models by name. Nothing here imports Lightning."""
