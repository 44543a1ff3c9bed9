"""Turns problems into graded responses, and those into training batches."""
