"""This package reads the keys of other hosts' config files, with one module for each host.

People paste entries from one host's file into another's, so we never guess which host a file was
written for. Every module is applied to every file. A module's docstring lists the keys that it
reads, and it defines whichever of these names its host needs:

- `server_tables(document, origin)` finds the entries under the host's own wrapper key.
- `translate(entry, fields)` rewrites the host's keys in one entry as ours, in place.
- `FILE_KEYS` are the keys around the entries that can restrict a server.
- `turns_off(server, servers, document, fields)` says whether those keys forbid it to start.
- `rules(server, document, fields)` gives what those keys say about a server's tools.
"""
