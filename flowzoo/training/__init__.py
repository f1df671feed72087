"""Training infrastructure shared by all methods: RNG, optimizer, learning-rate schedule, EMA and checkpoint IO."""
