"""Visual explanations of a model's predictions."""
