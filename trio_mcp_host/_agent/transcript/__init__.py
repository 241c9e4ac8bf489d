"""A conversation as a list of entries, and what is read from them. There is no I/O here."""
