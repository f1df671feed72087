"""The evaluator protocol, the evaluation schedule and the best model."""
