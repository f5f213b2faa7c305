"""One HTTP attempt, made by the official SDK through the gate. The reply is read from the gate's meter."""

import importlib
import os
import ssl
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import cache
from typing import Any

import httpx2

from runcap._errors import UsageError
from runcap._io import IO, on_threads
from runcap.gate import Terms
from runcap.runs import LiveRun
from runcap.transport import Pin, http_client_of, pinned
from runcap.wire import Api, BodyEncoder, api_for, dialect

SDK_OPTIONS = frozenset({"extra_headers", "extra_query", "timeout", "betas"})
"""What `request` may hold for the SDK, rather than for the request's body."""

_SDKS = {Api.ANTHROPIC: "anthropic", Api.RESPONSES: "openai", Api.CHAT: "openai"}
_CLASSES = {"anthropic": "Anthropic", "openai": "OpenAI"}
_LONGEST_UNSTREAMED_TOKENS = 21_333
"""Above this a reply can take so long that providers ask for a stream."""
_TIMEOUT = httpx2.Timeout(600, connect=30)
"""The SDKs allow 5 s to connect. A thousand runs that start together can keep an event loop busy for longer,
and their timeouts would count against the provider's breaker."""


def choose_api(model: str, client: object, api: str | None) -> Api:
    """`api` decides; then the client's SDK; then the model's name."""
    if api is not None and api not in list(_SDKS):
        raise UsageError(f"api must be one of {', '.join(_SDKS)}; got {api!r:.80}.")
    chosen = Api(api) if api else api_for(model)
    if client is None:
        return chosen
    sdks = {kind.__module__.partition(".")[0] for kind in type(client).__mro__} & _CLASSES.keys()
    if not sdks:
        raise UsageError(f"client must be an anthropic or openai client; got a {type(client).__name__}.")
    http_client_of(client)
    if _SDKS[chosen] in sdks:
        return chosen
    if api:
        raise UsageError(f"api={api!r} needs a client from the {_SDKS[chosen]} package.")
    return Api.ANTHROPIC if "anthropic" in sdks else Api.CHAT


class Provider:
    """One run's line to its model. Making it proves that there is a key; it costs nothing until `send`."""

    def __init__(self, api: Api, client: Any, request: Mapping[str, Any], io: IO) -> None:
        self._sdk = importlib.import_module(_SDKS[api])
        self._path = dialect(api).path
        self._io = io
        self._request = request
        self._owns_client = client is None
        self._client = client or _new_client(self._sdk, io.is_async)
        self._is_async = isinstance(http_client_of(self._client), httpx2.AsyncClient)
        if self._is_async and not io.is_async:
            raise UsageError(
                "This agent has an async client. Use arun, aresume or astream, or a sync client."
            )
        if any(not (key.isascii() and key.isprintable()) or key != key.strip() for key in self._keys()):
            raise UsageError(
                "The API key has a line break, a space at one end or an invisible character. Remove it."
            )
        # Middleware and clients such as Azure's read the body, so they get it as data.
        is_plain = type(self._client) is _client_class(self._sdk, self._is_async) and not getattr(
            self._client, "middleware", None
        )
        self._encoder = BodyEncoder(api) if is_plain else None
        self.terms = Terms()
        self.host: str = self._client.base_url.host
        self.extra = {name: value for name, value in request.items() if name not in SDK_OPTIONS}
        self.extra |= self.extra.pop("extra_body", None) or {}
        self.errors = (self._sdk.APIError, httpx2.RequestError)
        """What `send` raises when the attempt fails."""

    def join(self, run: LiveRun) -> None:
        # The loop owns retries, so the SDK makes none.
        self._pinned = pinned(self._client, Pin(run, self.terms), max_retries=0)
        self._idle_seconds = run.settings.retries.idle_seconds

    @property
    def must_stream(self) -> bool:
        caps = (self.extra.get(name) for name in ("max_tokens", "max_output_tokens", "max_completion_tokens"))
        long = any(isinstance(cap, int) and cap > _LONGEST_UNSTREAMED_TOKENS for cap in caps)
        return long or bool(self.extra.get("stream"))

    def send(self, body: dict[str, Any]) -> AsyncGenerator[str, None]:
        """Yields a stream's text as it arrives. Afterwards `terms.attempt` says how it went."""
        self.terms.attempt = None
        sending = self._send(body)
        return on_threads(sending) if self._io.is_async and not self._is_async else sending

    async def _send(self, body: dict[str, Any]) -> AsyncGenerator[str, None]:
        stream = bool(body.get("stream"))
        options = self._options(stream)
        payload = {"content": self._encoder.encode(body)} if self._encoder else {"body": body}
        sent = self._pinned.post(
            self._path, cast_to=httpx2.Response, options=options, stream=stream, **payload
        )
        response = await sent if self._is_async else sent
        attempt = self.terms.attempt
        async with aclosing(self._chunks(response)) as chunks:
            async for _ in chunks:
                if attempt and attempt.meter and (text := attempt.meter.take_text()):
                    yield text
                if attempt and attempt.reply:  # settled, so a connection that lingers is not waited for
                    break

    async def _chunks(self, response: httpx2.Response) -> AsyncGenerator[bytes, None]:
        try:
            if self._is_async:
                async for chunk in response.aiter_bytes():
                    yield chunk
            else:
                for chunk in response.iter_bytes():
                    yield chunk
        finally:
            await response.aclose() if self._is_async else response.close()

    def _options(self, stream: bool) -> dict[str, Any]:
        request = self._request
        timeout = httpx2.Timeout(request.get("timeout", self._client.timeout))
        if stream:
            timeout.read = min(timeout.read or self._idle_seconds, self._idle_seconds)
        headers = {"anthropic-beta": ",".join(request["betas"])} if request.get("betas") else {}
        headers |= request.get("extra_headers") or {}
        return {"timeout": timeout, "headers": headers, "params": request.get("extra_query") or {}}

    def without_keys(self, text: str) -> str:
        """Providers quote the key that they reject."""
        for key in self._keys():
            if len(key) >= 8:
                text = text.replace(key, "[key]")
        return text

    def _keys(self) -> list[str]:
        keys = (getattr(self._client, name, None) for name in ("api_key", "auth_token"))
        return [key for key in keys if isinstance(key, str)]

    async def close(self) -> None:
        if self._owns_client:
            await self._client.close() if self._is_async else self._client.close()


def _client_class(sdk: Any, is_async: bool) -> Any:
    return getattr(sdk, ("Async" if is_async else "") + _CLASSES[sdk.__name__])


def _new_client(sdk: Any, is_async: bool) -> Any:
    prefix, variable = "Async" if is_async else "", f"{sdk.__name__.upper()}_API_KEY"
    missing = UsageError(f"No API key: set {variable}. For a local server, any value will do.")
    if sdk.__name__ == "openai" and not os.environ.get(variable):
        raise missing
    http = getattr(sdk, f"Default{prefix}HttpxClient")(verify=_trust())
    client = _client_class(sdk, is_async)(http_client=http, timeout=_TIMEOUT)
    if not any(getattr(client, name, None) for name in ("api_key", "auth_token", "credentials")):
        raise missing
    return client


@cache
def _trust() -> ssl.SSLContext:
    """Loading the certificates is most of what a client costs, so runs share them."""
    return httpx2.create_ssl_context()
