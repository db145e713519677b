"""Finds a model's tables, and records which of their rows are looked up or changed."""
