"""Inference on a replica, independent of the transport."""
