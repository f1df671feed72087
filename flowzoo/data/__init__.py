"""Datasets, batching and the DataModule base class."""
