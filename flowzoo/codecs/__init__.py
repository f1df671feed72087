"""Codecs convert between the user's examples and tensors. Each is fitted once and then frozen."""
