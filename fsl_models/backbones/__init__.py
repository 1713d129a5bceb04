"""Backbones: feature extractors that return the feature maps of their last blocks."""
