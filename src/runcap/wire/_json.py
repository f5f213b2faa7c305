"""JSON from strangers: accessors that give an empty value for one of the wrong type."""

import json
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

MAX_TOKENS = 10**10
"""No real count comes near this, and it keeps costs inside the ledger's integers."""

_ITEMS_AT_ONCE = 2_000
_decoder = json.JSONDecoder()
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def as_dict(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_dicts(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def one_or_many(value: object) -> list[Json]:
    """For a place that takes one object or a list of them."""
    return [value] if isinstance(value, dict) else as_dicts(value)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_count(value: object) -> int | None:
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        return None
    return int(min(value, MAX_TOKENS))


def count_at(value: object, *path: str) -> int:
    for key in path:
        if not isinstance(value, dict) or (value := value.get(key)) is None:
            return 0
    return as_count(value) or 0


def value_at(fields: Json, path: str) -> Any:
    """A dot in `path` leads into an object."""
    key, _, rest = path.partition(".")
    return value_at(as_dict(fields.get(key)), rest) if rest else fields.get(key)


def with_value(fields: Json, path: str, value: object) -> Json:
    """A copy with the field at `path` set, or removed if `value` is None."""
    key, _, rest = path.partition(".")
    value = with_value(as_dict(fields.get(key)), rest, value) if rest else value
    return fields | {key: value} if value is not None else {k: v for k, v in fields.items() if k != key}


def dump_text(value: object) -> str:
    return _encoder.encode(value)


def dump(value: object) -> bytes:
    # Half a surrogate pair is legal in JSON but not in UTF-8; this writes it back as its JSON escape.
    return _encoder.encode(value).encode(errors="backslashreplace")


def list_bytes(items: list[Any]) -> int:
    """The size of its `dump`, taken in parts, since no other thread runs while the encoder does."""
    starts = range(0, len(items), _ITEMS_AT_ONCE)
    return max(2, 1 + sum(len(dump(items[start : start + _ITEMS_AT_ONCE])) - 1 for start in starts))


def parse_object(data: bytes | bytearray) -> Json | None:
    try:
        text = data.decode(errors="replace").strip("\ufeff \t\r\n")
        value, end = _decoder.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value if end == len(text) and isinstance(value, dict) else None
