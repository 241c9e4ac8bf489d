"""This module finds the files that a server needs to run: its program, interpreter and libraries.

They are mounted read-only without being listed in `allowRead`. An entry that nobody has approved
could abuse that, by naming a private file as its command or argument. So a path counts only if it
is an executable, an interpreter's script, or a part of an installation that holds code.

That comes to the command, the interpreter on its `#!` line, and the `bin` and `lib` of their venv
or installation. For `python server.py` or `node server.js`, it also has that one script and its
`node_modules`. A program that a shell script starts is not found.
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import attrs

from .paths import is_within, links_to, real, refusal

SYSTEM = tuple(
    Path("/", name) for name in "usr bin sbin lib lib32 lib64 libx32 nix/store gnu/store".split()
)
_INTERPRETER = re.compile(r"(python|pypy|node|nodejs|deno|bun|tsx|uv|ruby|java|(ba|da|z)?sh)[\d.]*")
_SCRIPT = re.compile(r"\.(pyz?|[cm]?[jt]s|rb|jar|sh)")
_CODE_FOLDERS = ("lib", "lib64", "libexec")
_MAX_FIRST_LINE = 256  # As in Linux.


@attrs.define
class ProgramFiles:
    """Collects in `paths` the files and folders of one server's program. They may include links."""

    home: Path
    search_path: str  # The server's `PATH`.
    host_search_path: str
    unapproved_in: Path | None  # The project or plugin, if nobody has approved its entry.
    paths: list[Path] = attrs.field(factory=list)

    def add_command(self, file: Path, args: Sequence[str], cwd: Path) -> None:
        """Add the command `file` and, if it is an interpreter, the first script among `args`."""
        self.add_executable(file)
        if _INTERPRETER.fullmatch(file.name):
            for argument in args:
                script = cwd / argument
                if os.path.isfile(script) and _SCRIPT.fullmatch(real(script).suffix):
                    self._check_approved(script)
                    self.paths.append(script)
                    self._add_packages(real(script))
                    break
        if file.name in ("uv", "uvx"):  # These look for a Python when they run.
            self.add_executable(real(file).with_name("uv"))
            self._add_from_search_path("python3")
            self._add(self.home / ".local/share/uv/python")

    def add_executable(self, file: Path) -> None:
        """Add an executable, the installation around it, and the interpreter on its `#!` line."""
        if file in self.paths or not (os.path.isfile(file) and os.access(file, os.X_OK)):
            return
        target = real(file)
        if self.unapproved_in and not (_is_python(target) or self._is_on_host_search_path(file)):
            self._check_approved(file)
        self.paths.append(file)
        # Each folder that a chain of links passes through may be an installation, as with a venv's
        # `python` and the Python that it leads to. One link in each folder is enough to find it.
        steps = {link.parent: link for link in links_to(file) if not os.path.isdir(link)}
        for step in (steps | {target.parent: target}).values():
            self._add_installation(step)
        self._add_packages(target)
        if not os.access(target, os.R_OK):
            return
        with open(target, "rb") as opened:
            line = opened.readline(_MAX_FIRST_LINE)
        if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).split()):
            self.add_executable(Path("/", words[0]))
            names = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
            if os.path.basename(words[0]) == "env" and names:
                self._add_from_search_path(names[0])

    def _add_from_search_path(self, name: str) -> None:
        if (found := shutil.which(name, path=self.search_path)) and os.path.isabs(found):
            self.add_executable(Path(found))

    def _add_installation(self, file: Path) -> None:
        """Add the code around a file in a venv, or in what conda, nvm, pyenv or uv installed."""
        folder, prefix = file.parent, file.parent.parent
        if is_within(self.home, [prefix]) or is_within(file, SYSTEM):
            return
        # Even a project named `bin` does not get its parent folder.
        if folder == self.unapproved_in:
            return
        if folder.name == "shims" and folder in map(real, self.host_search_path.split(os.pathsep)):
            self._add(prefix)  # A version manager, which picks the program when it runs.
        elif folder.name == "bin":
            if prefix != self.home / ".local":  # That `bin` has the user's own scripts.
                self._add(folder)
            for name in _CODE_FOLDERS:
                self._add(prefix / name)
            if os.path.isdir(prefix / "conda-meta"):
                for name in ("ssl", "share"):
                    self._add(prefix / name)
            if os.path.isfile(prefix / "pyvenv.cfg"):
                self._add(prefix / "pyvenv.cfg")
                self.add_executable(folder / "python")

    def _add_packages(self, file: Path) -> None:
        """Add the `node_modules` in which Node.js looks for what `file` imports."""
        installed = [folder for folder in file.parents if folder.name == "node_modules"]
        if installed:
            self._add(installed[-1])
        elif file.suffix.endswith(("js", "ts")):
            for folder in file.parents:
                if self.unapproved_in and not is_within(folder, [self.unapproved_in]):
                    break
                if os.path.isfile(folder / "package.json"):
                    self._add(folder / "package.json")
                    self._add(folder / "node_modules")
                    break

    def _add(self, path: Path) -> None:
        """Add a part that was found by its name, unless it is a link that leads elsewhere."""
        if os.path.exists(path) and path not in self.paths:
            # A venv's lib64.
            if not os.path.islink(path) or real(path) == real(path.parent) / "lib":
                self.paths.append(path)

    def _is_on_host_search_path(self, file: Path) -> bool:
        found = shutil.which(file.name, path=self.host_search_path)
        return found is not None and real(found) == real(file)

    def _check_approved(self, file: Path) -> None:
        """Refuse a program of an unapproved entry that is outside its own folder and the system."""
        if self.unapproved_in and not is_within(real(file), [self.unapproved_in, *SYSTEM]):
            raise refusal(
                f"its entry is not approved, and its program {str(real(file))!r} is neither in "
                f"{str(self.unapproved_in)!r} nor on the PATH",
                "approve it with approve_project, or put the entry in mcp_servers",
            )


def _is_python(file: Path) -> bool:
    """Whether a file is the interpreter of a whole installation, to which a venv may lead."""
    return file.name.startswith("python") and any(file.parent.parent.glob("lib/python3*/os.py"))
