"""The one path of a call: who is calling, what they may do, and the hooks around it."""
