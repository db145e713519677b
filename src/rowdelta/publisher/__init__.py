"""The trainer's end of a log: ``Publisher`` and ``RawEmbeddingStreamer``."""
