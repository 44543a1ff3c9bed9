"""Slots, and the recipe that composes the tricks that fill them.

Torch is imported only when a tensor is computed, so planning can check a recipe without importing it.
"""
