"""Prepares a model for ``torch.export``, and checks what the trace has built in."""
