"""Which endpoints are metered, which are free, and the names of the rest."""

import re
from functools import lru_cache

from runcap.wire._values import Api, Unmetered

_METERED = {
    "/chat/completions": Api.CHAT,
    "/responses": Api.RESPONSES,
    "/responses/compact": Api.RESPONSES,
    "/embeddings": Api.EMBEDDINGS,
    "/v1/messages": Api.ANTHROPIC,
}
_FREE = re.compile(
    r"/(count_tokens|input_tokens|moderations|cancel|oauth2?(/v[\d.]+)?/token|models"
    r"|files|uploads(/[^/]+/(parts|complete))?"
    r"|conversations(/conv_[^/]+(/items)?)?|skills(/[^/]+/versions)?)$"
)
_NAMES = {
    "batches": "batches",
    "audio": "audio",
    "images": "images",
    "videos": "videos",
    "realtime": "realtime",
    "live": "realtime",
    "fine_tuning": "fine-tuning",
    "evals": "evals",
    "vector_stores": "vector-stores",
    "containers": "containers",
    "agents": "agents",
    "sessions": "agents",
    "assistants": "assistants",
    "threads": "assistants",
    "completions": "completions",
    "complete": "completions",
}


@lru_cache(maxsize=256)
def route(method: str, path: str) -> Api | Unmetered | None:
    """None for a free endpoint. Only the end of a path counts, so any prefix may come before it."""
    if method.upper() in ("GET", "HEAD", "DELETE", "OPTIONS"):
        return None
    path = path.partition("?")[0].rstrip("/")
    for suffix, api in _METERED.items():
        if path.endswith(suffix):
            return api
    segments = path.split("/")
    # A file added to a vector store is paid for by the day, unlike a plain upload.
    if _FREE.search(path) and ("vector_stores" not in segments or segments[-1] == "cancel"):
        return None
    return Unmetered(next((_NAMES[part] for part in segments if part in _NAMES), path or "/"))
