"""Episode sampling, batch loading and augmentation."""
