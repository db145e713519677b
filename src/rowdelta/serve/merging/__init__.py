"""Runs several requests as one call, and tests whether a program allows that."""
