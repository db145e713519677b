"""The trainer's end of a log: ``Publisher`` and ``RawEmbeddingStreamer``.

``Publisher._publish_once`` lists the steps of a publish. ``commit_builder`` picks the rows, and
``copier`` copies and queues them, on the training thread; ``state_copier`` does the same for the
training state. In the background, ``commit.delivery`` writes the data files, and
``commit.committer`` waits for those of all ranks and writes the record.

If a step fails, ``commit.in_flight`` undoes the publish, and its rows are pending again.
"""
