"""The rows that have changed, and that each consumer has yet to read."""
