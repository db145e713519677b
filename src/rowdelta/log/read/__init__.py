"""Finds, downloads and checks the commits that a reader needs."""
