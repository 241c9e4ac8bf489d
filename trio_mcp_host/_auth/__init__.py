"""This package supplies the credentials for remote servers. Start with `credentials.py`."""
