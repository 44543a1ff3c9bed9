"""Loads or generates problems. Nothing here imports torch, so planning can check the data quickly."""
