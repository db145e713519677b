"""Threads, locks, files and ranks: plumbing that knows nothing of embedding tables."""
