"""Runs, artifacts and registered models in MLflow."""
