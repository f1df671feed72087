"""Arrays that are neither images nor tables."""
