"""The hook for PyInstaller, which finds it by the `pyinstaller40` entry point."""

import os


def hook_dirs() -> list[str]:
    return [os.path.dirname(__file__)]
