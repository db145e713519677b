"""Ships rows from a trainer to replicas: the file format, the log, and both of its ends."""
