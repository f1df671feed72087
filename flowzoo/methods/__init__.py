"""Training methods: one LightningModule per file."""
