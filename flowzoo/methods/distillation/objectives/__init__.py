"""Distribution-matching objectives, one per file."""
