"""What a request names, for a gateway that must know before it picks the request's host or lets it pass."""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from runcap._hosts import UNLISTED
from runcap.wire._body import TOO_DEEP, parse_whole
from runcap.wire._estimate import InputEstimate
from runcap.wire._json import Json, as_dict, as_dicts, as_text
from runcap.wire._models import model_at
from runcap.wire._request import Request
from runcap.wire._routes import _protocol_at
from runcap.wire._values import Reply, Unreadable

_COUNTS = re.compile(r"(?:/models/(?P<model>[^/:]+))?[/:](?:count[_-]?tokens|input_tokens)(?::\w+)?/?$", re.I)


class Named(NamedTuple):
    models: list[str]
    """The one that is asked for, and then any that it may call or fall back on. A count may name none."""
    history: str = ""
    """The id of the stored history that it continues."""
    stored_ids: frozenset[str] = frozenset()
    """The stored items and containers that it uses."""


def names_a_model(method: str, path: str) -> bool:
    """Whether the request is a model call or a count of tokens."""
    return method == "POST" and bool(_COUNTS.search(path) or _protocol_at(path))


def names_in(path: str, body: bytes) -> Named:
    """For a request that `names_a_model`. Raises `Unreadable`, as the gate would."""
    try:
        return _names_in(path, parse_whole(body, "", lambda _: []).fields)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None


def _names_in(path: str, fields: Json) -> Named:
    counting = _COUNTS.search(unquote(path))
    # A count has the body of the call whose path it extends.
    protocol, named = _protocol_at(counting.string[: counting.start()] if counting else path) or (None, {})
    stated = protocol.model_in(fields) if protocol else as_text(fields.get("model")).removeprefix("models/")
    name = (counting and counting["model"]) or named.get("model") or named.get("deployment") or stated
    if not (name or counting):
        raise Unreadable("the request body names no model")
    if protocol is None:
        return Named([name] if name else [])
    estimate, model = InputEstimate(), model_at(name, UNLISTED)
    protocol.add_settings(estimate, fields, model)
    protocol.add_items(estimate, fields.get(protocol.history_field), model)
    stored_ids = estimate.stored_ids | _containers([fields, *as_dicts(fields.get("tools"))])
    models = filter(None, [name, *estimate.models, estimate.image_model])
    return Named(list(models), protocol.stored_history(fields)[0], frozenset(stored_ids - {""}))


def stored_ids_of(request: Request, reply: Reply) -> set[str]:
    """The ids by which a later request could use what the provider has kept of this exchange."""
    items, ids = as_dicts(reply.body.get("output")), set(request.protocol.stored_as(request, reply)[0])
    if ids:
        ids.update(as_text(item.get("id")) for item in items)
    return (ids | _containers([reply.body, *items])) - {""}


def _containers(holders: Iterable[Json]) -> set[str]:
    """A body, a tool or an item of output can name the container in which the provider runs code."""
    return {
        as_text(value)
        for holder in holders
        for value in (
            holder.get("container"),
            as_dict(holder.get("container")).get("id"),
            holder.get("container_id"),
            as_dict(holder.get("environment")).get("container_id"),
        )
    }
