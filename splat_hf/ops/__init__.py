"""Tensor functions that import nothing from Transformers, each beside its oracle."""
