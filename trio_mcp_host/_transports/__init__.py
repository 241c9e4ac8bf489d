"""This package has the transports, which move JSON-RPC messages and know nothing of tools.

Each implements `Transport`, from `_jsonrpc/transport.py`.
"""
