"""One copy of a replica's tables for all processes of a host. ir/shared.md is the specification."""
