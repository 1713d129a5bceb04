"""Trial scheduling with Ray Tune, and sampling and storage with Optuna."""
