"""Utilities for all packages: errors, files, the cache, registries, logging and progress bars."""
