"""This package knows who a gateway's users are, and runs what each user has of their own."""
