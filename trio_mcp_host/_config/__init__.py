"""Options, settings and config files. Nothing here knows Trio."""
