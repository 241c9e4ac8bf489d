"""This module runs an entry's `headersHelper`: a shell command that prints headers as JSON."""

import json
from collections.abc import AsyncGenerator

import httpx2
import trio

from .._concurrency import hidden_nursery
from .._config.read.fields import BadEntry, Fields
from .._config.read.remote import read_headers
from .._config.servers import ServerConfig
from .._config.settings import Settings
from .._secrets import Redactor
from .._transports.platform import Guard, close_pipe, reap, shell_command

TIMEOUT = 10.0
MAX_OUTPUT = 64 * 1024


class HelperError(Exception):
    """The command gave no headers. The message never quotes its stdout, which may hold a secret."""


def is_proxy_challenge(response: httpx2.Response) -> bool:
    """Whether a response is an access proxy's demand to sign in: a redirect with a challenge.

    `mcp.client.oauth` reacts only to a 401, so callers treat such a response as one.
    """
    return response.is_redirect and "www-authenticate" in response.headers


class HeadersHelper(httpx2.Auth):
    """Adds the command's headers to each request of one connection.

    The command runs once, and again whenever the server refuses its headers. If it prints no
    `Authorization` header, the request also goes through `auth`.
    """

    def __init__(
        self, config: ServerConfig, settings: Settings, guard: Guard, auth: httpx2.Auth | None
    ) -> None:
        self._config = config
        self._settings = settings
        self._guard = guard
        self._auth = auth
        self._headers: dict[str, str] | None = None
        self._running = trio.Lock()
        # This tells the transport that changed headers still belong to the same user.
        self.is_one_account = config.auth is None

    async def headers(self, refused: dict[str, str] | None = None) -> dict[str, str]:
        """Return the headers. The command runs if there are none yet, or if they are `refused`."""
        async with self._running:  # Calls that were refused together share one run.
            if self._headers is None or self._headers is refused:
                self._headers = await self._run()
            return self._headers

    async def async_auth_flow(  # noqa: ASYNC900  # The transport closes it.
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        """Add the helper's headers. If the server refuses them, ask for fresh ones once."""
        headers = await self.headers()
        request.headers.update(headers)
        if self._auth and "authorization" not in map(str.lower, headers):
            auth = self._auth
        else:
            auth = httpx2.Auth()  # The base class sends the request unchanged.
        may_rerun = True
        flow = auth.async_auth_flow(request)
        try:
            outgoing = await anext(flow)
            while True:
                response = yield outgoing
                refused = response.status_code in (401, 403) or is_proxy_challenge(response)
                if refused and may_rerun and outgoing.url == request.url:
                    may_rerun = False
                    if (fresh := await self.headers(refused=headers)) != headers:
                        outgoing.headers.update(fresh)
                        response = yield outgoing
                outgoing = await flow.asend(response)
        except StopAsyncIteration:
            return
        finally:
            await flow.aclose()

    async def _run(self) -> dict[str, str]:
        """Run the helper command, and return the headers that it prints. Raises `HelperError`."""
        config = self._config
        assert config.headers_helper
        env = self._settings.child_env(config)
        env |= {
            "CLAUDE_CODE_MCP_SERVER_NAME": config.name,
            "CLAUDE_CODE_MCP_SERVER_URL": config.url,
        }
        command = shell_command(config.headers_helper)
        stdout, stderr, code = bytearray(), bytearray(), None
        try:
            with trio.move_on_after(TIMEOUT):
                process = await self._guard.spawn(command, env, config.cwd)
                code = await self._collect(process, stdout, stderr)
        except OSError as error:
            raise HelperError(f"its headersHelper cannot be started: {error.strerror}") from None
        if code is None:
            raise HelperError(f"its headersHelper did not finish in {TIMEOUT:g} s")
        if code:
            said = Redactor(config, env)(stderr.decode(errors="replace")).strip()
            last_line = f": {said.splitlines()[-1][:200]!r}" if said else ""
            raise HelperError(f"its headersHelper exited with code {code}{last_line}")
        try:
            printed = json.loads(stdout)
        except (ValueError, RecursionError):
            printed = None
        if not isinstance(printed, dict):
            raise HelperError('its headersHelper must print a JSON object, {"Name": "value"}')
        try:
            return read_headers(printed, Fields("", None))
        except BadEntry as error:
            raise HelperError(f"in what its headersHelper printed, {error}") from None

    async def _collect(self, process: trio.Process, stdout: bytearray, stderr: bytearray) -> int:
        """Keep the last `MAX_OUTPUT` bytes of stdout and of stderr, and return the exit code."""

        async def read(stream: trio.abc.ReceiveStream, kept: bytearray) -> None:
            async for chunk in stream:
                kept += chunk
                del kept[:-MAX_OUTPUT]

        assert process.stdin and process.stdout and process.stderr
        try:
            close_pipe(process.stdin)
            async with hidden_nursery() as nursery:
                nursery.start_soon(read, process.stdout, stdout)
                nursery.start_soon(read, process.stderr, stderr)
                try:
                    code = await process.wait()
                finally:
                    # This kills its children, which could keep the pipes open.
                    self._guard.release(process)
        finally:
            await reap(process)
        return code
