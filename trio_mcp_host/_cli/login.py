"""This module runs the commands `login` and `logout`."""

import webbrowser

import trio
from rich.text import Text

from trio_mcp_host import AuthError, login, logout

from .problems import BROKEN, cause_of, describe
from .sources import Sources
from .terminal import Terminal
from .text import count, one_line


async def sign_in(terminal: Terminal, sources: Sources, server: str, browser: bool) -> int:
    """Sign in to a server. Returns 1 if that fails, or if the server then does not connect."""

    async def open_url(url: str) -> None:
        if (known := host.servers[server]).status == "failed":
            cause = cause_of(known)
            terminal.warn(f"the server did not ask for a login, so one may not help: {cause}")
        terminal.note("To sign in, open this address in a browser on this machine:")
        terminal.tell(Text(f"  {one_line(url, 2000)}", "cyan"))
        if browser:
            terminal.hide()  # The browser may be a text browser, which takes over the terminal.
            await trio.to_thread.run_sync(webbrowser.open, url, abandon_on_cancel=True)
        terminal.show_busy(lambda: Text("waiting for you to sign in", "dim"))

    async with sources.open(terminal) as host:
        async with terminal.animating():
            terminal.show_busy(lambda: Text(f"connecting to {one_line(server)}", "dim"))
            try:
                status = await login(host, server, open_url=open_url)
            except AuthError as error:
                status = host.servers[server]
                terminal.error(str(error))
                if status.status == "connected":
                    terminal.note("The server accepts connections as it is, without a new login.")
                elif status.status == "failed" and str(status.error) not in str(error):
                    terminal.tell(*describe(status, sources, terminal.err))
                return 1
        if status.status in BROKEN:
            terminal.error("you are signed in, but the server does not connect")
            terminal.tell(*describe(status, sources, terminal.err))
            return 1
        connected = status.status == "connected"
        state = f"has {count(len(status.tools), 'tool')}" if connected else f"is {status.status}"
        await terminal.write_line(f"Signed in to {one_line(server)}, which {state}.")
    return 0


async def sign_out(terminal: Terminal, sources: Sources, server: str) -> int:
    async with sources.open(terminal) as host:
        outcome = "Signed out of" if await logout(host, server) else "You were not signed in to"
        await terminal.write_line(f"{outcome} {one_line(server)}.")
    return 0
