"""Computes effects and verdicts from run records. This package imports neither torch nor a plotting library."""
