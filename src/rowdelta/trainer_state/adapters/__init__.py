"""Saves and loads each kind of object: optimizers, schedulers, kernels and id maps."""
