"""The store in PostgreSQL, shared by any number of machines.

A shared cap is locked while a call is decided, so round trips are what a fleet waits for. Statements
whose result nobody needs therefore travel with the next one that has a result, as one query with its
values quoted by libpq. Nothing is kept in a session: settings and locks end with their transaction.
"""

import functools
import hashlib
import os
import queue
import re
import selectors
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg import adapt, conninfo, pq

from runcap._errors import Stopped, UsageError
from runcap.store._database import Row, Transaction, Values, unusable
from runcap.store._schema import MIGRATIONS, Step, apply_steps, pending_steps

SCHEMA = "runcap"
POOL_SIZE = 8
CONNECT_SECONDS = 5
IDLE_SECONDS = 10
"""The server ends a transaction whose process has frozen, before others give up on its locks."""
LOCK_SECONDS = 15
STATEMENT_SECONDS = 20
BULK_SECONDS = 600
"""For streams and migrations, in place of the limits on statements and on idling."""
SILENCE_SECONDS = 3
"""How long past its own limit a server may be silent before we call it frozen."""
STREAM_ROWS = 1000

_CONNECTION_DEFAULTS: dict[str, Any] = {
    "connect_timeout": CONNECT_SECONDS,
    "fallback_application_name": "runcap",
    "keepalives_idle": 60,
}
_CLOCK = "SELECT date_part('epoch', clock_timestamp())"
_FIXES = {
    "25006": "It is read-only: set RUNCAP_STORE to the primary server.",
    "42501": f"Let its user create the schema {SCHEMA}, or make that user the schema's owner.",
    "53100": "Free some disk space on its server, then resume.",
    "55P03": f"Another program has kept it locked for {LOCK_SECONDS} s: close that program.",
}
_ANY_FIX = "Check that the server is up and that RUNCAP_STORE is right, then resume."

# Closing a connection in a forked child would end the parent's session.
_inherited: list[object] = []


def connection_settings(url: str) -> dict[str, Any]:
    """libpq quotes a URL that it cannot read, and takes part of an unescaped password for the host."""
    with suppress(psycopg.Error, ValueError):
        named = conninfo.conninfo_to_dict(url)
        place = f"{named.get('host')}{named.get('dbname')}"
        if "@" not in place and re.fullmatch(r"[\d,]*", str(named.get("port", ""))):
            return _CONNECTION_DEFAULTS | named | {"client_encoding": "UTF8"}
    raise UsageError(
        "RUNCAP_STORE must look like postgresql://user:password@host:5432/database, or like"
        " host=... dbname=... user=... In a URL's password, write @ as %40, / as %2F, a space as %20 and %"
        " as %25. For a file with = in its name, put ./ in front."
    )


def _in_dialect(sql: str) -> str:
    """Text must sort as it does in SQLite, whatever the server's language."""
    return re.sub(r"\bTEXT\b", 'TEXT COLLATE "C"', sql.replace("{compact}", ""))


class _Number(adapt.Loader):
    """`sum()` of integers is a `numeric` here. The rules expect what SQLite gives."""

    def load(self, data: Any) -> int | float:
        text = bytes(data)
        return int(text) if text.lstrip(b"-").isdigit() else float(text)


@functools.lru_cache(maxsize=512)
def _template(sql: str) -> bytes:
    """A `%s` for every `?` outside quotes."""
    return re.sub(r"('[^']*')|\?", lambda match: match[1] or "%s", sql.replace("%", "%%")).encode()


class _Link:
    """One connection. It is driven through libpq, since psycopg would wait for a frozen server for ever."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._connection = psycopg.connect(autocommit=True, **settings)
        self._connection.adapters.register_loader("numeric", _Number)
        self._pq = self._connection.pgconn
        self._values = adapt.Transformer(self._connection)

    @property
    def is_broken(self) -> bool:
        return self._pq.status != pq.ConnStatus.OK

    @property
    def is_idle(self) -> bool:
        return self._pq.transaction_status == pq.TransactionStatus.IDLE

    def send(self, statements: list[tuple[str, Values]], seconds: float) -> list[list[Row]]:
        """One round trip. Returns the rows of each statement."""
        give_up = time.monotonic() + seconds
        self._pq.send_query(b";".join(self._bound(*statement) for statement in statements))
        while self._pq.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE, give_up)
        results: list[pq.abc.PGresult] = []
        while True:
            while self._pq.is_busy():
                self._wait(selectors.EVENT_READ, give_up)
            if (result := self._pq.get_result()) is None:
                return [self._rows(result) for result in results]
            results.append(result)

    def _bound(self, sql: str, values: Values) -> bytes:
        quote = self._values.as_literal
        return _template(sql) % tuple(
            b"NULL" if value is None else quote(int(value) if isinstance(value, bool) else value)
            for value in values
        )

    def _wait(self, events: int, give_up: float) -> None:
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._pq.socket, events)
            if not selector.select(give_up - time.monotonic()):
                raise TimeoutError("its server does not answer")
        self._pq.consume_input()

    def _rows(self, result: pq.abc.PGresult) -> list[Row]:
        if result.status == pq.ExecStatus.COMMAND_OK:
            return []
        if result.status != pq.ExecStatus.TUPLES_OK:
            raise psycopg.errors.error_from_result(result)
        self._values.set_pgresult(result)
        return self._values.load_rows(0, result.ntuples, tuple)

    def close(self) -> None:
        self._connection.close()


class _Pool:
    """Connects on demand, so that a server that is down is a refusal at once, with its cause."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.pid = os.getpid()
        self._settings = settings
        self._idle: list[_Link] = []
        self._thread = threading.local()
        # Unlike a semaphore, this queue may be used by a finalizer that interrupts its own thread.
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(POOL_SIZE):
            self._turns.put(None)

    @property
    def is_my_turn(self) -> bool:
        return getattr(self._thread, "has_turn", False)

    @contextmanager
    def turn(self) -> Iterator[None]:
        if self.is_my_turn:
            yield
            return
        try:
            self._turns.get(timeout=STATEMENT_SECONDS)
        except queue.Empty:
            raise TimeoutError(f"all {POOL_SIZE} connections are waiting for its server") from None
        try:
            self._thread.has_turn = True
            yield
        finally:
            self._thread.has_turn = False
            self._turns.put(None)

    def take(self) -> tuple[_Link, bool]:
        """A connection, and whether it was used before."""
        with suppress(IndexError):
            return self._idle.pop(), True
        return _Link(self._settings), False

    def give_back(self, link: _Link) -> None:
        if link.is_idle and len(self._idle) < POOL_SIZE:
            self._idle.append(link)
        else:
            link.close()

    def empty(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class _Transaction:
    def __init__(self, pool: _Pool, bulk: bool = False) -> None:
        self._pool = pool
        self._link: _Link | None = None
        self._now: float | None = None
        self._seconds = BULK_SECONDS if bulk else STATEMENT_SECONDS
        self._waiting: list[tuple[str, Values]] = []
        self._begin = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = {SCHEMA};"
            f" SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; SET LOCAL statement_timeout = '{self._seconds}s';"
            f" SET LOCAL idle_in_transaction_session_timeout = '{BULK_SECONDS if bulk else IDLE_SECONDS}s'"
        )

    @property
    def now(self) -> float:
        if self._now is None:
            [(self._now,)] = self.send((_CLOCK, ()))[-1]
        return self._now

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        if self._now is not None:
            return self.send((sql, values))[-1]
        *_, rows, [(self._now,)] = self.send((sql, values), (_CLOCK, ()))
        return rows

    def run(self, sql: str, values: Values = ()) -> None:
        self._waiting.append((sql, tuple(values)))

    def lock(self, name: str, *, shared: bool = False) -> None:
        digest = hashlib.blake2b(name.encode(), digest_size=8, person=b"runcap").digest()
        key = int.from_bytes(digest, signed=True)
        self.run(f"SELECT pg_advisory_xact_lock{'_shared' if shared else ''}(?)", (key,))

    def send(self, *statements: tuple[str, Values]) -> list[list[Row]]:
        batch, self._waiting = [*self._waiting, *statements], []
        seconds = self._seconds + SILENCE_SECONDS
        if self._link:
            return self._link.send(batch, seconds)
        batch.insert(0, (self._begin, ()))
        self._link, was_used = self._pool.take()
        try:
            return self._link.send(batch, seconds)
        except psycopg.Error:
            if not (was_used and self._link.is_broken):
                raise
        # The server went away while the connection lay idle. A first trip commits no write, so it may
        # be made again.
        self._link.close()
        self._pool.empty()
        self._link, _ = self._pool.take()
        return self._link.send(batch, seconds)

    def commit(self) -> None:
        if self._link is None:
            self.send()
        self.send(("COMMIT", ()))

    def close(self) -> None:
        """Rolls back whatever was not committed."""
        if self._link is None or self._pool.pid != os.getpid():
            return
        try:
            if not self._link.is_idle:
                with suppress(psycopg.Error, OSError):
                    self._link.send([("ROLLBACK", ())], SILENCE_SECONDS)
        finally:
            self._pool.give_back(self._link)


class Postgres:
    """Its tables are in a schema of their own, so the database may be shared with other programs."""

    remote = True

    def __init__(self, url: str) -> None:
        self._settings = settings = connection_settings(url)
        port = f":{settings['port']}" if "port" in settings else ""
        self.name = f"postgresql://{settings.get('host', '')}{port}/{settings.get('dbname', '')}"
        self._pool = _Pool(settings)
        try:
            self._migrate()
        except BaseException:
            self.close()
            raise

    def _migrate(self) -> None:
        with self.transaction() as tx:
            if not self._pending(tx):
                return
        with self._errors(), closing(_Transaction(self._own(), bulk=True)) as migration:
            migration.lock("migrations")
            # Asked again under the lock: another process may have been first.
            if steps := self._pending(migration):
                # Even with IF NOT EXISTS, creating it needs a right that the schema's owner may lack.
                if not migration.rows("SELECT 1 FROM pg_namespace WHERE nspname = ?", (SCHEMA,)):
                    migration.run(f"CREATE SCHEMA {SCHEMA}")
                migration.run("CREATE TABLE IF NOT EXISTS runcap_format (version INTEGER NOT NULL)")
                apply_steps(migration, steps, _in_dialect)
                migration.run("INSERT INTO runcap_format VALUES (?)", (len(MIGRATIONS),))
            migration.commit()

    def _pending(self, tx: Transaction) -> list[Step]:
        tables = tx.rows("SELECT tablename FROM pg_tables WHERE schemaname = ?", (SCHEMA,))
        if ("runcap_format",) in tables:
            [(version,)] = tx.rows(f"SELECT max(version) FROM {SCHEMA}.runcap_format")
            return pending_steps(self.name, version)
        if tables:
            cause = f"its schema {SCHEMA} holds another program's tables"
            raise unusable(self.name, cause, "Set RUNCAP_STORE to another database.")
        return pending_steps(self.name, 0)

    def _own(self) -> _Pool:
        if self._pool.pid != os.getpid():
            _inherited.append(self._pool)
            self._pool = _Pool(self._settings)
        return self._pool

    def _refusal(self, error: Exception) -> Stopped:
        # Later lines quote the statement, and with it the user's text.
        cause = " ".join(str(error).partition("\n")[0].split())
        return unusable(self.name, cause, _FIXES.get(getattr(error, "sqlstate", ""), _ANY_FIX))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, TimeoutError) as error:
            raise self._refusal(error) from None

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        pool = self._own()
        if pool.is_my_turn:
            # A finalizer has interrupted a transaction, whose locks it would wait for in vain.
            raise unusable(self.name, "this thread is in the middle of a transaction", "Try again.")
        with self._errors(), pool.turn(), closing(_Transaction(pool)) as tx:
            yield tx
            tx.commit()

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        pool = self._own()
        with self._errors(), pool.turn(), closing(_Transaction(pool)) as tx:
            return tx.send((sql, values), ("COMMIT", ()))[-2]

    def stream(self, sql: str, values: Values = ()) -> Iterator[Row]:
        # It takes no turn, since its reader may be slow and may use the store meanwhile.
        with self._errors(), closing(_Transaction(self._own(), bulk=True)) as tx:
            tx.run(f"DECLARE stream NO SCROLL CURSOR FOR {sql}", values)
            while True:
                rows = tx.send((f"FETCH {STREAM_ROWS} FROM stream", ()))[-1]
                yield from rows
                if len(rows) < STREAM_ROWS:
                    return

    def now(self) -> float:
        now: float = self.rows(_CLOCK)[0][0]
        return now

    def is_busy(self) -> bool:
        return True

    def is_gone(self) -> bool:
        return False

    def close(self) -> None:
        self._own().empty()
