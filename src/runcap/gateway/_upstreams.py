"""Where requests are relayed to. Only settings choose a host; a request chooses among them by its path."""

import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from yarl import URL

from runcap._errors import UsageError
from runcap.gateway._clients import ANTHROPIC, OPENAI, VERTEX_HOST
from runcap.wire import MESSAGES, Protocol

CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_KEY_HEADERS = frozenset({"authorization", "x-api-key", "x-goog-api-key", "api-key"})
_VERTEX_LOCATION = re.compile(r"(?:/v1\w*)?/projects/[^/]+/locations/(us|eu|[a-z]+-[a-z]+\d+)/", re.ASCII)
_UNVERSIONED = re.compile(r"/(messages|models|files)(/|$)")


@dataclass(frozen=True)
class Upstream:
    protocol: Protocol
    base: str
    host: str
    port: int
    path: str
    proxy: URL | None
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The real keys that it is sent, by the stand-in that a client sends for each."""
    refusal: str | None = None
    """If set, no request is relayed to it, and this says why."""

    def resolve(self, path: str, headers: Mapping[str, str]) -> tuple["Upstream", str]:
        """Where the client would have sent this request, had it not been given our address."""
        if self.base == OPENAI.default_url and "chatgpt-account-id" in headers:
            return self._moved_to(CHATGPT_URL), path  # This is Codex, signed in to ChatGPT.
        if self.host == VERTEX_HOST and (found := _VERTEX_LOCATION.match(path)):
            where = found[1]
            host = f"{where}-{VERTEX_HOST}" if "-" in where else f"aiplatform.{where}.rep.googleapis.com"
            return self._moved_to(f"https://{host}{self.path}"), path
        if self.protocol is MESSAGES and _UNVERSIONED.match(path) and not self.path.endswith("/v1"):
            return self, f"/v1{path}"  # The Vercel AI SDK expects the version to be in the base URL.
        return self, path

    def real_header(self, name: str, value: str) -> str:
        """The header's value, with the real key in place of its stand-in."""
        if not self.keys or name.lower() not in _KEY_HEADERS:
            return value
        scheme, space, key = value.rpartition(" ")
        return scheme + space + self.keys.get(key, key)

    def real_query(self, query: str) -> str:
        """Likewise for a query string, since Google also takes a key there."""
        return re.sub(r"(^|&)key=([^&]+)", lambda key: f"{key[1]}key={self.keys.get(key[2], key[2])}", query)

    def _moved_to(self, url: str) -> "Upstream":
        return replace(upstream_at(url, self.protocol, url), keys=self.keys)


def refusing(protocol: Protocol, why: str) -> Upstream:
    return Upstream(protocol, "", "", 0, "", None, refusal=why)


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
