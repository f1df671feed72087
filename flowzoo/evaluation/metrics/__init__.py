"""Metrics on feature vectors."""
