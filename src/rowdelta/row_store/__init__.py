"""Keeps tables in Valkey or Redis, and reads them at one commit. ir/row-store.md is the spec."""
