"""Brings a replica's model up to date with the log."""
