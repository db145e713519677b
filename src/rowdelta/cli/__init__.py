"""The ``rowdelta`` command."""

from rowdelta.cli.main import main

__all__ = ["main"]
