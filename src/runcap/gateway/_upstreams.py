"""Where requests are relayed to. Only settings choose a host; a request chooses among them by its path."""

import os
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from yarl import URL

from runcap._errors import UsageError
from runcap.wire import CHAT, MESSAGES, Protocol


class ClientSetting(NamedTuple):
    """The environment variable from which a provider's clients take their base URL."""

    route: str
    """The path under which a private gateway serves it."""
    protocol: Protocol
    """The protocol whose error format those clients read."""
    default_url: str
    variable: str
    aliases: tuple[str, ...]
    """Variables that some frameworks read before that one."""


ANTHROPIC = ClientSetting(
    "/anthropic",
    MESSAGES,
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
)
OPENAI = ClientSetting(
    "/openai/v1", CHAT, "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_BASE",)
)
CLIENT_SETTINGS = (ANTHROPIC, OPENAI)
_ONLY_OPENAI = ("/v1/responses", "/v1/chat/", "/v1/embeddings")


@dataclass(frozen=True)
class Upstream:
    protocol: Protocol
    base: str
    host: str
    port: int
    path: str
    proxy: URL | None
    for_chatgpt: "Upstream | None" = None
    """Codex has another default when it is signed in to ChatGPT, and only its requests show that it is."""

    def chosen_by(self, headers: Mapping[str, str]) -> "Upstream":
        return self.for_chatgpt if self.for_chatgpt and "chatgpt-account-id" in headers else self


def client_protocol(path: str, headers: Mapping[str, str]) -> Protocol:
    """Whose client sent this. Both providers have paths such as `/v1/models`; for those, a header decides."""
    by_header = "anthropic-version" in headers and not path.startswith(_ONLY_OPENAI)
    return MESSAGES if by_header or path.startswith("/v1/messages") else CHAT


def configured_url(setting: ClientSetting) -> str:
    return os.environ.get(setting.variable) or setting.default_url


def upstream_at(text: str, protocol: Protocol, source: str) -> Upstream:
    """`source` names the setting that gave the address. The address is not repeated: it may hold a key."""
    url = _http_url(text)
    if url is None or url.query_string or url.fragment or url.user or url.password:
        raise UsageError(
            f"{source} must be an http:// or https:// address with no password or query, like"
            f" {(ANTHROPIC if protocol is MESSAGES else OPENAI).default_url}."
        )
    assert url.host and url.port
    return Upstream(protocol, str(url).rstrip("/"), url.host, url.port, url.path.rstrip("/"), _proxy_for(url))


def _http_url(text: str) -> URL | None:
    try:
        url = URL(text.strip())
        return url if url.scheme in ("http", "https") and url.host and url.port else None
    except ValueError:
        return None


def _proxy_for(url: URL) -> URL | None:
    # Read once here: aiohttp's own `trust_env` costs a thread hop per request, and adds ~/.netrc passwords.
    proxies = urllib.request.getproxies()
    named = proxies.get(url.scheme) or proxies.get("all")
    if not named or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    if proxy := _http_url(named if "://" in named else f"http://{named}"):
        return proxy
    raise UsageError(
        f"The proxy for {url.host} is not an HTTP proxy, the only kind that the gateway can use. Set"
        f" {url.scheme.upper()}_PROXY to one, or add {url.host} to NO_PROXY."
    )
