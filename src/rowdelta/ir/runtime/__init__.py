"""Runs a loaded program."""
