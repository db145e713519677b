"""Attaches tracking to a model's modules, and to the wrappers around them."""
