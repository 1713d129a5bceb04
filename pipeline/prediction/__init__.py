"""Classification of new images with a saved model, without Ray or MLflow."""
