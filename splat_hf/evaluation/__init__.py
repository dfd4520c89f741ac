"""Perplexity, recall, task metrics and health of a model."""
