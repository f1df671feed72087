"""Generators wrap a network and define how it is sampled."""
