"""Turns planned runs into processes, on this machine or on Ray. Only the workers import torch."""
