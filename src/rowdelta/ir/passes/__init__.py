"""Rewrites of an exported graph."""
