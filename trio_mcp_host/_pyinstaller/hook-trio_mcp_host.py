"""What PyInstaller cannot learn from our import statements."""

from PyInstaller.utils import hooks  # type: ignore[import-not-found, import-untyped, unused-ignore]

# Many of our modules are imported late, by name.
hiddenimports = hooks.collect_submodules("trio_mcp_host", lambda name: "._pyinstaller" not in name)
# The search's word lists. Several dependencies read their own version as they are imported.
datas = hooks.collect_data_files("trio_mcp_host")
datas += hooks.copy_metadata("trio-mcp-host", recursive=True)
