"""Readers of table files and DataFrames."""
