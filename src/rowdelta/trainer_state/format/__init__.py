"""How entries are stored. ir/log.md is the specification."""
