"""How records and data files are encoded. ir/log.md is the specification."""
