"""Saves a trainer's optimizers and other objects beside its model, and restores both.

An adapter turns each object into *entries*, which are small trees of values and tensors, and into
tables that have a row for each row of one of the model's. Both are named after the model's
parameters and never after ranks or parameter groups, so they fit another sharding plan too.
"""
