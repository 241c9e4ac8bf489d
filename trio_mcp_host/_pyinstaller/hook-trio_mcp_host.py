"""Tells PyInstaller about the modules and files that it cannot find from import statements."""

from PyInstaller.utils import hooks  # type: ignore[import-not-found, import-untyped, unused-ignore]

# Many of our modules are imported late, by name.
hiddenimports = hooks.collect_submodules("trio_mcp_host", lambda name: "._pyinstaller" not in name)
# The word lists of the tool search.
datas = hooks.collect_data_files("trio_mcp_host")
# Several dependencies read their own version from their metadata as they are imported.
datas += hooks.copy_metadata("trio-mcp-host", recursive=True)
