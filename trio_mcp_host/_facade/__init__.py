"""This package holds the public face of a host: `open_host`, `Host`, `login` and `logout`."""
