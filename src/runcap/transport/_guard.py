"""Hooking a client. The SDKs offer no hook that sees proxies and mounts, so this reaches into httpx2's."""

import copy
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

import httpx2

from runcap._errors import Stopped, UsageError
from runcap._settings import load_settings
from runcap.gate import WEBSOCKET, check_unmetered
from runcap.runs import LiveRun, current_run
from runcap.transport._httpx import SIGNER
from runcap.transport._transports import AsyncTransport, Guarded, Pin, SyncTransport

Client = TypeVar("Client")
_HTTP = (httpx2.Client, httpx2.AsyncClient)


def guard(client: Client) -> Client:
    """Put every call of this client through the gate, as part of the current run.

    Takes an `anthropic` or `openai` client, sync or async, or an `httpx2` one. The client is changed
    in place and returned, so its copies are guarded too; guarding it twice changes nothing.
    """
    http = http_client_of(client)
    if not isinstance(http._transport, Guarded):
        _wrap(http, None)
    if client is not http:
        _hook_sdk(client, cast(Guarded, http._transport).pin)
    return client


def pinned(client: Client, pin: Pin, **options: Any) -> Client:
    """A copy of the client that belongs to one run, and shares the original's connections."""
    original = http_client_of(client)
    http: Any = copy.copy(original)
    http._runcap_original = original  # the SDKs close an HTTP client when it is collected
    _wrap(http, pin)
    if client is original:
        return http  # type: ignore[no-any-return]
    twin: Client = type(client).with_options(client, http_client=http, **options)  # type: ignore[attr-defined]
    _hook_sdk(twin, pin)
    return twin


def enclosing_run(client: object) -> LiveRun | None:
    """The current run; or the one that this client is tied to, unless the current one is inside that."""
    current = current_run()
    transport = None if client is None else http_client_of(client)._transport
    pin = transport.pin if isinstance(transport, Guarded) else None
    return pin.run if pin and not (current and pin.run.id in current.chain) else current


def http_client_of(client: object) -> httpx2.Client | httpx2.AsyncClient:
    http = client if isinstance(client, _HTTP) else getattr(client, "_client", None)
    if isinstance(http, _HTTP) and (http is client or hasattr(client, "with_options")):
        return http
    if "httpx" in (kind.__module__.partition(".")[0] for kind in (*type(http).__mro__, type(client))):
        raise UsageError("runcap cannot guard the old httpx package. Give the SDK an httpx2 client, or none.")
    raise UsageError(
        f"runcap guards anthropic, openai and httpx2 clients, not {type(client).__name__}. For a framework,"
        " guard the SDK client that it uses; or run the whole program under `runcap exec`."
    )


def _wrap(http: Any, pin: Pin | None) -> None:
    kind = AsyncTransport if isinstance(http, httpx2.AsyncClient) else SyncTransport
    http._mounts = {pattern: inner and kind(inner, pin) for pattern, inner in http._mounts.items()}
    http._transport = kind(http._transport, pin)


def _hook_sdk(client: Any, pin: Pin | None) -> None:
    """Close the two ways around an SDK client's transport: a copy with another one, and WebSockets."""
    _hook_methods(client, pin)
    _bar_websockets(client)


def _hook_methods(client: Any, pin: Pin | None) -> None:
    client.copy = client.with_options = partial(_guarded_copy, client, pin)
    client._build_request = partial(_with_signer, client)


def _with_signer(client: Any, *arguments: Any, **options: Any) -> httpx2.Request:
    """Some clients sign a request before its transport sees it, so the transport must be able to sign too."""
    request: httpx2.Request = type(client)._build_request(client, *arguments, **options)
    request.extensions[SIGNER] = client._prepare_request
    return request


def _guarded_copy(client: Any, pin: Pin | None, **options: Any) -> Any:
    twin = type(client).copy(client, **options)
    if twin._client is not client._client:
        return pinned(twin, pin) if pin else guard(twin)
    _hook_methods(twin, pin)
    if options.get("websocket_base_url"):
        _bar_websockets(twin)
    return twin


def _bar_websockets(client: Any) -> None:
    """OpenAI's WebSocket modes pass through no transport, but each begins by reading this address."""
    if hasattr(client, "websocket_base_url"):
        try:
            check_unmetered(load_settings(), WEBSOCKET)
        except Stopped as refusal:
            client.websocket_base_url = _Barred(refusal)


class _Barred(httpx2.URL):
    def __init__(self, refusal: Stopped) -> None:
        self._refusal = refusal

    def __repr__(self) -> str:
        return "<refused by runcap>"

    @property
    def _uri_reference(self) -> NoReturn:  # type: ignore[override]
        raise copy.copy(self._refusal)
