"""Storing conversations, and resuming them."""
