"""Inference of a table's column types, PII and entities."""
