"""This module signs a user in to a remote server, and out again. `_auth` does the OAuth.

Signing in needs a person and a browser, so a host never starts it by itself. A server without a
usable token is `needs-auth` until the application calls `login`.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated

from .._concurrency import require_trio
from .._errors import AuthError
from .._host.status import ServerStatus
from .._host.supervisor import Supervisor
from .._marks import Holds
from .host import Host


async def login(
    host: Host,
    server: str,
    *,
    open_url: Annotated[Callable[[str], Awaitable[object]] | None, Holds.CALLBACK] = None,
    timeout: float = 300,  # noqa: ASYNC109  # The flow reports it as an `AuthError`.
) -> ServerStatus:
    """Sign the user in to a remote server through a browser, store the token, and reconnect.

    The server's cached tool list is deleted, since it may be another account's.

    Args:
        host: An open host. A child host needs a `token_dir` of its own.
        server: The name of one of the host's own remote servers.
        open_url: An async function that is given the URL to visit, in a browser on this machine. By
            default the system's browser is opened.
        timeout: The seconds that the user has to sign in.

    Returns:
        The server's status after reconnecting. A server that is disabled, or lazy and not yet used,
        is not connected.

    Raises:
        AuthError: The sign-in failed or timed out, or the server cannot use a stored token.
        UnknownNameError: There is no such server.

    Example:
        async with open_host() as host:
            if (await host.wait_ready("docs")).status == "needs-auth":
                await login(host, "docs")
    """
    require_trio()
    target = _remote(host, server)
    config = target.config
    if not config.can_sign_in:
        raise AuthError(
            f"server {server!r} is given credentials of its own; a login would go unused"
            if config.oauth.enabled
            else f"server {server!r} has oauth turned off; a login would go unused"
        )
    await target.wait_settled()  # The server's 401 says where to sign in, and for which scopes.
    oauth = await host._fleet.shared.credentials.oauth()
    with _as_auth_error(target, "signing in to"):
        await oauth.login(config, target.challenge, open_url, timeout)
    return await _start_afresh(host, target)


async def begin_web_login(
    host: Host, server: str, redirect_uri: str, browser: str
) -> tuple[str, Callable[[str], Awaitable[ServerStatus]]]:
    """Begin a sign-in for a gateway's user, whose browser is on another machine.

    Returns the URL to send the browser to, and a function that finishes the sign-in when it is
    given the URL to which the browser came back.
    """
    target = _remote(host, server)
    await target.wait_settled()
    oauth = await host._fleet.shared.credentials.oauth()
    with _as_auth_error(target, "signing in to"):
        url, store = await oauth.begin_web_login(
            target.config, target.challenge, redirect_uri, browser
        )

    async def finish(callback_url: str) -> ServerStatus:
        with _as_auth_error(target, "signing in to"):
            await store(callback_url)
        await _start_afresh(host, _remote(host, server))
        return await host.wait_ready(server)

    return url, finish


async def logout(host: Host, server: str) -> bool:
    """Delete the token stored for a server's URL, and ask the authorization server to revoke it.

    The token is deleted even if revoking fails. If there was a token, the server's cached tool list
    is deleted and the server is reconnected.

    Args:
        host: An open host. A child host needs a `token_dir` of its own.
        server: The name of one of the host's own remote servers.

    Returns:
        Whether there was a token.

    Raises:
        AuthError: The token store cannot be used, or the server is not remote.
        UnknownNameError: There is no such server.
    """
    require_trio()
    target = _remote(host, server)
    oauth = await host._fleet.shared.credentials.oauth()
    with _as_auth_error(target, "signing out of"):
        had_token = await oauth.logout(target.config)
    if had_token:
        await _start_afresh(host, target)
    return had_token


async def _start_afresh(host: Host, target: Supervisor) -> ServerStatus:
    """Drop the tools that were listed for the previous account, and reconnect if in use."""
    target.end_instances("its account has changed")  # Their sessions are the previous account's.
    await target.forget_cache()
    unwanted = target.is_resting and host._fleet.shared.settings.lazy
    if unwanted or target.status.status == "disabled":
        target.withdraw_tools()
        return target.status
    return await host.reconnect(target.config.name)


def _remote(host: Host, server: str) -> Supervisor:
    """Return the server to sign in to or out of. Raises `AuthError` if that makes no sense."""
    host._fleet.check_open()
    target, shared = host._fleet.own_server(server), host._fleet.shared
    if not shared.token_dir:
        raise AuthError("give this child host a token_dir of its own, to keep its user's tokens in")
    if target.config.error:
        raise AuthError(f"server {server!r} cannot be used: {target.status.error}")
    if not target.config.is_remote:
        raise AuthError(f"server {server!r} is not remote, so there is nothing to sign in to")
    return target


@contextlib.contextmanager
def _as_auth_error(target: Supervisor, doing: str) -> Iterator[None]:
    """Turn the OAuth flow's errors into an `AuthError`, with secrets masked."""
    from .._auth.oauth import FAILURES
    from .._auth.steps import explain

    try:
        yield
    except FAILURES as error:
        message = f"{doing} server {target.config.name!r} failed: {target.redact(explain(error))}"
        # Chain only the application's own error. Any other may quote a request with a secret.
        from_open_url = getattr(error, "reason", None) == "application_error"
        raise AuthError(message) from (error.__cause__ if from_open_url else None)
