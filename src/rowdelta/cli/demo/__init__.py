"""``rowdelta demo``: train online, and keep a separate serving process identical to the trainer."""
