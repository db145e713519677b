"""The log: its records, files and stores, the way through it, and its upkeep.

It knows no model, and needs neither TorchRec nor Numba. ir/log.md specifies the format.
"""
