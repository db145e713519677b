"""The trainer's end of a log: ``Publisher`` and ``RawEmbeddingStreamer``.

A changed row gets from ``Publisher.publish`` to a visible commit in four steps:

1. ``commit_builder`` takes its id from the tracker.
2. ``copier`` copies it to the host, and queues it unless its published hash is unchanged.
3. The thread of ``commit.delivery`` writes it to a data file. ``publish`` does not wait for that.
4. The thread of ``commit.committer`` waits for the files of all ranks, and writes the record.

If a step fails, ``commit.in_flight`` undoes the publish, and the row is pending again.
"""
