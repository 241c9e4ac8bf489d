"""This package gives a model skills: folders of instructions that it loads when it needs them.

`document.py` parses a `SKILL.md`, and `folders.py` finds and reads skills on disk. `library.py`
gathers those and the servers' skills for one conversation, and implements the `Skill` tool.
`notices.py` tells the model which skills there are.
"""
