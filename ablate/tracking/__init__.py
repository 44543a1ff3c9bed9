"""Copies run folders to MLflow, TensorBoard and W&B."""
