"""`runcap gateway`: serve until told to stop."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Mapping

from runcap._budget import Budget
from runcap._errors import UsageError
from runcap.gateway._access import AccessPolicy, is_loopback
from runcap.gateway._clients import ANTHROPIC, GEMINI, OPENAI, VERTEX, ClientSetting
from runcap.gateway._named import NamedRuns
from runcap.gateway._server import Server, listen
from runcap.gateway._upstreams import Upstream, refusing, upstream_at
from runcap.loops import Policy

MIN_TOKEN_CHARS = 16
SHUTDOWN_SECONDS = 8
"""Inside the ten that Docker allows before it kills."""
_SWEEP_SECONDS = 10


def serve(
    *,
    host: str,
    port: int,
    token: str | None,
    anthropic_url: str | None,
    openai_url: str | None,
    budget: Budget,
    labels: Mapping[str, str],
    loops: Policy,
    watch: bool,
    say: Callable[[str], None],
) -> None:
    _check_token(host, token)
    anthropic = _upstream(ANTHROPIC, anthropic_url, "--anthropic-url")
    openai = _upstream(OPENAI, openai_url, "--openai-url")
    not_found_hint = (
        "Anthropic's and Google's base URL is the gateway's address, and OpenAI's is that with /v1."
    )
    google = {setting: _optional_upstream(setting, port) for setting in (GEMINI, VERTEX)}
    access = AccessPolicy({"/v1": openai}, token, not_found_hint, {ANTHROPIC: anthropic, **google})
    runs = NamedRuns(budget, labels, loops, watch, say)

    async def main() -> None:
        await runs.check()
        with listen(host, port) as listener:
            banner = _banner(host, listener.getsockname()[1], anthropic, openai, watch)
            await _serve(Server(access, runs), runs, listener, lambda: say(banner))

    asyncio.run(main())


async def _serve(server: Server, runs: NamedRuns, listener: socket.socket, ready: Callable[[], None]) -> None:
    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(
                number, lambda *_: loop.call_soon_threadsafe((hurry if stop.is_set() else stop).set)
            )
    try:
        await server.start(listener)
        gc.freeze()  # the modules are most of the heap, and need not be walked again
        ready()
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _SWEEP_SECONDS)
            await runs.end_idle()
    finally:
        await server.close(SHUTDOWN_SECONDS, hurry)
        await runs.end_idle(0)


def _check_token(host: str, token: str | None) -> None:
    if token is None and not is_loopback(host):
        raise UsageError(
            f"Other machines may reach {host!r}, so the gateway needs a token: set RUNCAP_GATEWAY_TOKEN."
        )
    if token is not None and (len(token) < MIN_TOKEN_CHARS or not all("!" <= char <= "~" for char in token)):
        raise UsageError(
            f"The token needs at least {MIN_TOKEN_CHARS} ASCII characters, and no spaces."
            " To make one: openssl rand -hex 16"
        )


def _upstream(setting: ClientSetting, given: str | None, flag: str) -> Upstream:
    return upstream_at(
        given or setting.configured_url() or "", setting.protocol, flag if given else setting.variable
    )


def _optional_upstream(setting: ClientSetting, port: int) -> Upstream:
    """A fault in an upstream that no client may ever call does not keep the gateway from starting."""
    try:
        upstream = _upstream(setting, None, "")
    except UsageError as error:
        return refusing(setting.protocol, str(error))
    if upstream.port == port and is_loopback(upstream.host):
        return refusing(setting.protocol, f"The gateway would relay to itself. Unset its {setting.variable}.")
    return upstream


def _banner(host: str, port: int, anthropic: Upstream, openai: Upstream, watch: bool) -> str:
    origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    lines = [f"runcap: The gateway is {'watching' if watch else 'listening'} on {origin}. Give its clients:"]
    served = ((ANTHROPIC, anthropic, "--anthropic-url", ""), (OPENAI, openai, "--openai-url", "/v1"))
    for setting, upstream, flag, path in served:
        if upstream.port == port and (upstream.host == host or is_loopback(upstream.host)):
            raise UsageError(
                f"The gateway would relay to itself, at {upstream.base}. Give the provider's address in"
                f" {flag}, and set {setting.variable} only for clients."
            )
        lines.append(f"  export {setting.variable}={origin}{path}  # to {upstream.host}")
    return "\n".join(lines)
