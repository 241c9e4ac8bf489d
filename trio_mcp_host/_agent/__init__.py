"""This package runs a model in a loop with a host's tools.

`query.py` and `client.py` are the two entry points. Each opens a `Conversation` (`opening.py`) and
makes a `Run` for each prompt (`run.py`). A run hands the prompt to the `Loop` (`loop.py`), which
asks the model (`model/`) and runs the calls of each reply (`dispatch.py`). All that happens is
appended to the transcript (`transcript/`), which a store may keep (`stores/`).
"""
