"""What a program holds: `open_host`, the `Host`, and signing in."""
