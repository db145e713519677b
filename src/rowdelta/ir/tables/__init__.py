"""Runs a float program on tables that a replica has quantized, or has left in a row store."""
