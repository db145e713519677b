"""The serving end of a log: ``Replica``."""
