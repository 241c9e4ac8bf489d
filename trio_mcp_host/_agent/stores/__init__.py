"""This package stores conversations and reads them back.

`protocol.py` says what a store must do, and `project.py` calls one. `journal.py` and `claims.py`
write a running conversation, and `sessions.py` has the public functions that list, read and delete.
The three `sqlite` modules are the built-in store.
"""
