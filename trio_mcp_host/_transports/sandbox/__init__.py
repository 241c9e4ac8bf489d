"""This package runs a stdio server inside bubblewrap, with only the files and hosts it is given.

Start with `transport.py`, which starts and ends the sandbox. The other modules are its parts:

- Files: `plan.py` decides the mounts, with the help of `program.py` and `protected.py`, and
  `arguments.py` turns them into options. `watch.py` notices when a mount stops protecting a file.
  `packages.py` keeps the download caches of `npx` and `uvx`.
- Network: `network.py` opens the ports that `entrances.py` lists inside the sandbox, `proxy.py`
  serves them, and `outbound.py` makes the connections that the rules allow.
- System calls: `seccomp.py` builds the filter.
"""
