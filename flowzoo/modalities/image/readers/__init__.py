"""Readers of image files, archives and captions."""
