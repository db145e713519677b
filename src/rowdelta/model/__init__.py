"""Presents any model as tables and dense state, whose rows can be read and written.

Start with ``view`` and ``walk``. Nothing here knows of tracking, and making a view changes neither
the model nor an earlier view.
"""
