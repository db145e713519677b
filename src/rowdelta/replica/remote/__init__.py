"""A replica whose large tables lie in a row store."""
