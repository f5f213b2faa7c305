"""Which models a request names, for a gateway that must know before it picks the request's host."""

import re
from urllib.parse import unquote

from runcap._hosts import UNLISTED
from runcap.wire._json import as_text, parse_object
from runcap.wire._models import model_at
from runcap.wire._routes import _protocol_at

_COUNTS = re.compile(r"(?:/models/(?P<model>[^/:]+))?[/:](?:count[_-]?tokens|input_tokens)(?::\w+)?/?$", re.I)


def names_a_model(method: str, path: str) -> bool:
    """Whether the request is a model call or a count of tokens."""
    return method == "POST" and bool(_COUNTS.search(path) or _protocol_at(path))


def models_named(path: str, body: bytes) -> list[str]:
    """The model that is asked for, which may be "", and then any that it may call or fall back on."""
    fields = parse_object(body) or {}
    if counting := _COUNTS.search(unquote(path)):
        return [as_text(fields.get("model")).removeprefix("models/") or counting["model"] or ""]
    protocol, named = _protocol_at(path) or (None, {})
    if protocol is None:
        return [""]
    name = named.get("model") or named.get("deployment") or protocol.model_in(fields)
    fields.pop(protocol.history_field, None)
    estimate = protocol.estimate_settings(fields, model_at(name, UNLISTED))
    return [name, *estimate.models, *filter(None, [estimate.image_model])]
