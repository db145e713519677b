"""What hooks into a model, and what each consumer has yet to read."""
