"""Makes commits durable and visible, on background threads."""
