"""Reads and writes the files of a log, on any store."""
