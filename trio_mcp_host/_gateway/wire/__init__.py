"""This package holds the transports by which clients reach the gateway: HTTP and stdio."""
