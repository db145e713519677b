"""Copies rows out of a model and into one. Publishers and replicas both build on it."""
