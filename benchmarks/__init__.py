"""Benchmarks of speed, memory and accuracy. Baselines are measured in the same run."""
