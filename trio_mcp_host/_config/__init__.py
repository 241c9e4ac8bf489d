"""This package turns options, environment variables and config files into checked values.

`settings.read_settings` gives a host's `Settings`, and `sources.load_servers` gives a
`ServerConfig` for each of its servers. Nothing here imports Trio or starts a server.
"""
