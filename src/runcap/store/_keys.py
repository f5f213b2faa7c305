"""The gateway's own API keys. Only a hash of each is stored, so a key is shown once and never again."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from runcap._errors import UsageError
from runcap._text import storable
from runcap.store._database import Database, Row
from runcap.store._patience import retried

KEY_PREFIX = "sk-runcap-"
_SELECT = "SELECT hash, name, labels, models, created, expires, revoked FROM gateway_keys"


class GatewayKey(NamedTuple):
    hash: str
    name: str
    labels: Mapping[str, str]
    models: Sequence[str]
    """The patterns of the models that it may call. With none, it may call any."""
    created: float
    expires: float | None
    revoked: float | None

    def state(self, now: float) -> str:
        if self.revoked is not None:
            return "revoked"
        return "expired" if self.expires is not None and self.expires <= now else "active"

    def allows(self, model: str) -> bool:
        return not self.models or matches_any(model, self.models)


def matches_any(model: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(model.lower(), pattern.lower()) for pattern in patterns)


class GatewayKeys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self, name: str, labels: Mapping[str, str], models: Sequence[str], expires: float | None
    ) -> str:
        """Returns the key. The name of one that was revoked or has expired may be used again."""
        key = KEY_PREFIX + secrets.token_hex(24)
        with self._database.transaction() as tx:
            tx.lock(f"gateway key:{name}")
            namesakes = map(_key_of, tx.rows(f"{_SELECT} WHERE name = ?", (name,)))
            if any(one.state(tx.now) == "active" for one in namesakes):
                raise UsageError(f"A key named {name!r} is in use. Choose another name, or revoke that key.")
            values = (_hash(key), name, json.dumps(labels, sort_keys=True), json.dumps(list(models)))
            tx.run("INSERT INTO gateway_keys VALUES (?, ?, ?, ?, ?, ?, NULL)", (*values, tx.now, expires))
        return key

    def revoke(self, name: str) -> None:
        with self._database.transaction() as tx:
            if not tx.rows(f"{_SELECT} WHERE name = ? FOR UPDATE", (storable(name),)):
                raise UsageError(f"No key is named {name!r:.80}. `runcap keys` lists them.")
            tx.run("UPDATE gateway_keys SET revoked = ? WHERE name = ? AND revoked IS NULL", (tx.now, name))

    @retried
    def find(self, key: str) -> GatewayKey | None:
        return next(map(_key_of, self._database.rows(f"{_SELECT} WHERE hash = ?", (_hash(key),))), None)

    def all(self) -> list[GatewayKey]:
        return [_key_of(row) for row in self._database.rows(f"{_SELECT} ORDER BY name, created")]


def _hash(key: str) -> str:
    """A key has 192 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _key_of(row: Row) -> GatewayKey:
    return GatewayKey(row[0], row[1], json.loads(row[2]), json.loads(row[3]), *row[4:])
