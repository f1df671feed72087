"""Sampling from a model. Nothing here imports Lightning."""
