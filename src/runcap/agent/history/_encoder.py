"""Writes the bodies of one conversation. Each resends the history, so each item is encoded only once."""

from runcap.wire import Json, dump


class BodyEncoder:
    def __init__(self, history_field: str) -> None:
        self._field = history_field
        self._encoded: dict[int, tuple[Json, bytes]] = {}
        """By identity. Keeping the item keeps its id from being used again."""

    def encode(self, body: Json) -> bytes:
        """An item must not change once it has been in a body."""
        fields = dict(body)
        pairs = [self._encoded.get(id(item)) or (item, dump(item)) for item in fields.pop(self._field)]
        self._encoded = {id(pair[0]): pair for pair in pairs}
        parts = [part for _, text in pairs for part in (b",", text)]
        return b"".join([b'{"%b":[' % self._field.encode(), *parts[1:], b"],", dump(fields)[1:]])
