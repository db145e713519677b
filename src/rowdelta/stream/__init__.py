"""The two ends of a log: Publisher and RawEmbeddingStreamer, and Replica and ``apply_delta``."""
