"""Independent implementations, in standard PyTorch and Ray Tune, to compare against."""
