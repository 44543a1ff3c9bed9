"""The networks being trained: forward passes, gradients, the optimizer and sharding."""
