"""Training of one model. Needs neither Ray, Optuna nor MLflow."""
