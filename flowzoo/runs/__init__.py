"""From a recipe to a run directory, and the `sample` and `evaluate` jobs."""
