"""The log: its format, its stores, and how it is read and maintained.

This package knows no model, and needs neither TorchRec nor Numba. ir/log.md specifies the format.
"""
