"""What the keys in other hosts' config files mean, with one module for each host.

People paste entries from one host's file into another's, so no file is taken to be in one dialect.
Every module is applied to every file. A module has those of these members that its host needs:

- `translate(entry, fields)` rewrites the host's keys in one entry as ours, in place.
- `FILE_KEYS` are the keys around the entries that can restrict a server.
- `turns_off(server, servers, document, fields)` says whether those keys forbid it to start.
- `rules(server, document, fields)` gives what those keys say about a server's tools.
"""
