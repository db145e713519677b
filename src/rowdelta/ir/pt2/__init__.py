"""The ``.pt2`` file format: its archive, its JSON documents and its tensors."""
