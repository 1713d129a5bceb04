"""Heads: classifiers that compute logits from one output layer's support and query features."""
