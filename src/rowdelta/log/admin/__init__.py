"""Maintains a log: restarts, retention, compaction, rollback, promotion and verification."""
