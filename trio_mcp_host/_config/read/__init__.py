"""This package reads config files, and checks an entry's fields in this host's own spelling."""
