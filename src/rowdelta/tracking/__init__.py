"""Tracks which rows of a model are looked up or changed. Start at ``tracker``.

1. A lookup runs a patched ``forward`` (``hooks.patched_methods``), which sets a byte for each of
   its rows (``pending.marks``).
2. An optimizer step (``writes.optimizers``) saves the earlier values of the rows that it will
   move, and then sets their bytes again (``pending.tracked_table``).
3. A read turns the bytes into ids (``draining``), adds them to each consumer's pending set
   (``pending.rows``), and takes one consumer's rows in a way that can be undone (``consumer``).
"""
