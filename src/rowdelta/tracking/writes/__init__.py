"""Detects writes to tables: optimizer steps, loads, and writes that nothing reports."""
