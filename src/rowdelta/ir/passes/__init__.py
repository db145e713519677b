"""Rewrites of an exported graph. ``pipelines`` lists them in order."""
