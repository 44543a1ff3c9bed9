"""The built-in tricks. Every `Trick` subclass in this folder that has a `name` is registered under that name.

Tricks use tensor methods and import torch only for annotations, so that planning does not have to load torch.
"""
