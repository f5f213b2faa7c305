"""Checkpoints: an `Agent` run's history and tool calls, only ever added to, and only by its owner."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from runcap.store import _breakers
from runcap.store._database import Database
from runcap.store._rows import Entry, NewEntry, ToolRow, insert, put_entries, select
from runcap.store._runs import check_epoch

_PROGRESS = ToolRow._fields[ToolRow._fields.index("verdict") :]
_SAVE_TOOL = (
    f"{insert(ToolRow, 'tool_calls')} ON CONFLICT (run, step, place)"
    f" DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _PROGRESS)}"
)


class ToolHealth(NamedTuple):
    breaker: str
    policy: _breakers.Policy
    healthy: bool
    hint: str | None = None


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(
        self,
        run_id: str,
        epoch: int,
        entries: Sequence[NewEntry] = (),
        tools: Sequence[ToolRow] = (),
        health: ToolHealth | None = None,
    ) -> bool:
        """Save entries and tool calls, all or none. Says whether a breaker opened."""
        with self._database.transaction() as tx:
            rows = tx.rows("SELECT epoch FROM runs WHERE id = ? FOR UPDATE", (run_id,))
            check_epoch(run_id, rows[0][0] if rows else None, epoch)
            put_entries(tx, run_id, entries)
            for tool in tools:
                tx.run(_SAVE_TOOL, tool)
            if health is None:
                return False
            if health.healthy:
                _breakers.succeeded(tx, health.breaker)
                return False
            return _breakers.failed(tx, health.breaker, health.policy, health.hint)

    def entries(self, run_id: str, kind: str | None = None) -> list[Entry]:
        sql = "SELECT seq, time, kind, body FROM entries WHERE run = ? AND kind = coalesce(?, kind)"
        rows = self._database.rows(f"{sql} ORDER BY seq", (run_id, kind))
        return [Entry(seq, time, kind, json.loads(body)) for seq, time, kind, body in rows]

    def tool_calls(self, run_id: str) -> list[ToolRow]:
        sql = f"{select(ToolRow, 'tool_calls')} WHERE run = ? ORDER BY step, place"
        return [ToolRow(*row) for row in self._database.rows(sql, (run_id,))]
