"""Servers: the protocol session, supervision, start-up and the `Host`."""
