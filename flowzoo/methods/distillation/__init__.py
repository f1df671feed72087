"""One-step distillation by distribution matching."""
