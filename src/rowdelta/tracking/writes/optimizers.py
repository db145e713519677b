"""The old name of ``steps``."""

from rowdelta.tracking.writes.steps import OptimizerWatch

__all__ = ["OptimizerWatch"]
