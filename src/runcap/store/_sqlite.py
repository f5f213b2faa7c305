"""The store in one SQLite file, shared by the processes of one machine."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from runcap._errors import Stopped
from runcap.store import _fork
from runcap.store._database import Row, Transaction, Values, unusable
from runcap.store._schema import MIGRATIONS, Step, apply_steps, pending_steps

BUSY_SECONDS = 10
TURN_SECONDS = 0.05
"""A thread waits for the file only this long at a time, so that the waits of many do not add up."""
_BUSY_MEMORY_SECONDS = 1
_PAGE_BYTES = 2048
"""A commit writes whole pages, so smaller ones are quicker. At half this, a call would not fit in its own."""
_CHECKPOINT_PAGES = 4000
"""A checkpoint waits for the disk twice, and the usual 1,000 pages fill in under a hundred calls."""
APPLICATION_ID = int.from_bytes(b"rcap")

_FIXES = {
    "SQLITE_BUSY": f"Another program has kept it locked for {BUSY_SECONDS} s: close that program.",
    "SQLITE_FULL": "Free some disk space, then resume.",
    "SQLITE_IOERR": "Check that its disk has space and is healthy, then resume.",
    "SQLITE_CORRUPT": "Restore it from a backup, or move it away to start an empty one.",
    "SQLITE_NOTADB": "Restore it from a backup, or set RUNCAP_STORE to another file.",
}
_ANY_FIX = "Make it writable, or set RUNCAP_STORE to another file."


class SQLite:
    """One connection per process, which its threads take in turns. Writers take the file in turns too."""

    remote = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        self._busy_until = 0.0
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)  # transcripts are private
            self._inode = path.stat().st_ino
            _fork.databases.add(self)
            self._migrate()

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self._path.absolute().as_uri()}?mode=rw"  # a store that was deleted is not made anew here
        connection = sqlite3.connect(
            uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
        return connection

    def _migrate(self) -> None:
        if not self._pending():
            return
        self.rows(f"PRAGMA page_size = {_PAGE_BYTES}")
        self.rows("PRAGMA journal_mode = WAL")
        with self.transaction() as tx:
            # Asked again under the lock: another process may have been first.
            apply_steps(tx, self._pending(), lambda sql: sql.replace("{compact}", "WITHOUT ROWID"))
            tx.run(f"PRAGMA application_id = {APPLICATION_ID}")
            tx.run(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _pending(self) -> list[Step]:
        [(version, application, tables)] = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        )
        if tables and application != APPLICATION_ID:
            raise unusable(self.name, "it is another program's database", "Set RUNCAP_STORE to another file.")
        return pending_steps(self.name, version)

    def _waits_on(self, error: sqlite3.OperationalError, began: float) -> bool:
        """Whether the file was only busy, and is worth another try."""
        if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
            return False
        self._busy_until = time.monotonic() + _BUSY_MEMORY_SECONDS
        time.sleep(0.001)  # SQLite itself does not wait while it changes the journal mode
        return time.monotonic() - began < BUSY_SECONDS

    def _refusal(self, error: Exception) -> Stopped:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        return unusable(self.name, error, _FIXES.get(code, _ANY_FIX))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._refusal(error) from error

    def _own(self) -> sqlite3.Connection:
        """Call it under the lock."""
        if self._connection is None:
            connection = self._connect()
            connection.execute(f"PRAGMA busy_timeout = {TURN_SECONDS * 1000:.0f}")
            self._connection = connection
        return self._connection

    @contextmanager
    def parked(self) -> Iterator[None]:
        """A child that inherits a connection believes that it holds its parent's file locks."""
        with self._lock:
            if self._connection and not self._connection.in_transaction:
                self._connection.close()
                self._connection = None
            yield

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        if self.is_gone():
            raise unusable(self.name, "it was deleted or replaced while in use", "Start the work again.")
        began = time.monotonic()
        try:
            while True:
                with self._lock:
                    connection = self._own()
                    if connection.in_transaction:  # a finalizer or a signal handler, in the middle of ours
                        raise sqlite3.OperationalError("a transaction is open")
                    with connection:  # around BEGIN too, so that Ctrl-C cannot leave the file locked
                        try:
                            connection.execute("BEGIN IMMEDIATE")
                        except sqlite3.OperationalError as error:
                            if self._waits_on(error, began):
                                continue
                            raise
                        yield _Transaction(connection, self.now())
                        return
        except sqlite3.Error as error:
            raise self._refusal(error) from error

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        began = time.monotonic()
        with self._errors():
            while True:
                try:
                    with self._lock:
                        return self._own().execute(sql, values).fetchall()
                except sqlite3.OperationalError as error:
                    if not self._waits_on(error, began):
                        raise

    def is_busy(self) -> bool:
        """Tries the write lock, unless it was found taken a moment ago."""
        if time.monotonic() < self._busy_until:
            return True
        try:
            with self._lock:
                connection = self._own()
                if not connection.in_transaction:
                    with connection:
                        connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error:
            self._busy_until = time.monotonic() + _BUSY_MEMORY_SECONDS
            return True
        return False

    def stream(self, sql: str, values: Values = ()) -> Iterator[Row]:
        with self._errors(), closing(self._connect()) as connection:
            yield from connection.execute(sql, values)

    def now(self) -> float:
        return time.time()

    def is_gone(self) -> bool:
        try:
            return os.stat(self.name).st_ino != self._inode
        except OSError:
            return True

    def close(self) -> None:
        with self._lock:
            _fork.databases.discard(self)
            if self._connection:
                self._connection.close()


class _Transaction:
    """`BEGIN IMMEDIATE` has locked the whole file, so finer locks have nothing left to do."""

    def __init__(self, connection: sqlite3.Connection, now: float) -> None:
        self._connection = connection
        self.now = now

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        return self._connection.execute(sql.removesuffix(" FOR UPDATE"), values).fetchall()

    def run(self, sql: str, values: Values = ()) -> None:
        self._connection.execute(sql, values)

    def lock(self, name: str, *, shared: bool = False) -> None:
        pass
