"""Fault injection into a training step."""

from flowzoo.methods.base import Method


def inject_before_step(monkeypatch, step, action):
    """Call `action(method)` at the start of the training step `step`."""
    original = Method.training_step

    def training_step(self, batch, batch_index):
        if self.progress.step == step:
            action(self)
        return original(self, batch, batch_index)

    monkeypatch.setattr(Method, "training_step", training_step)


def raise_memory_error(_):
    raise MemoryError
