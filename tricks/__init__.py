"""The catalogue. Every `Trick` subclass with a `name` in this folder is found by that name.

Tricks use tensor methods and import torch only for annotations, so that planning stays quick.
"""
