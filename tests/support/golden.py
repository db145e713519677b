"""The folders of files that releases have written, oldest first."""

from pathlib import Path

RELEASES = sorted((Path(__file__).parents[2] / "ir" / "golden").iterdir())
