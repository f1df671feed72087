"""Collectives and strategies for distributed training."""
