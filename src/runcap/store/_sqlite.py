"""The store in one SQLite file, shared by the processes of one machine."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from runcap._errors import Stopped
from runcap.store._database import Row, Transaction, Values, unusable
from runcap.store._schema import MIGRATIONS, pending_statements

BUSY_SECONDS = 10
APPLICATION_ID = int.from_bytes(b"rcap")

_FIXES = {
    "SQLITE_BUSY": f"Another program has kept it locked for {BUSY_SECONDS} s: close that program.",
    "SQLITE_FULL": "Free some disk space, then resume.",
    "SQLITE_IOERR": "Check that its disk has space and is healthy, then resume.",
    "SQLITE_CORRUPT": "Restore it from a backup, or move it away to start an empty one.",
    "SQLITE_NOTADB": "Restore it from a backup, or set RUNCAP_STORE to another file.",
}
_ANY_FIX = "Make it writable, or set RUNCAP_STORE to another file."

# Closing a connection in a forked child would drop the locks of the child's own one.
_inherited: list[sqlite3.Connection] = []


class SQLite:
    """One connection per process, which its threads take in turns. Writers take the file in turns too."""

    remote = False

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._pid = os.getpid()
        self._lock = threading.RLock()
        with self._errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                path.touch(mode=0o600)  # transcripts are private
            self._inode = path.stat().st_ino
            self._connection = self._connect()
            self._migrate()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    def _migrate(self) -> None:
        if not self._pending():
            return
        self._use_wal()
        with self.transaction() as tx:
            # Asked again under the lock: another process may have been first.
            for statement in self._pending():
                tx.run(statement.format(compact="WITHOUT ROWID"))
            tx.run(f"PRAGMA application_id = {APPLICATION_ID}")
            tx.run(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _pending(self) -> list[str]:
        [(version, application, tables)] = self.rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
        )
        if tables and application != APPLICATION_ID:
            raise unusable(self.name, "it is another program's database", "Set RUNCAP_STORE to another file.")
        return pending_statements(self.name, version)

    def _use_wal(self) -> None:
        """SQLite does not wait for a busy file while it changes the journal mode, so we do."""
        give_up = time.monotonic() + BUSY_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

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
        if self._pid != os.getpid():
            _inherited.append(self._connection)
            self._pid, self._lock, self._connection = os.getpid(), threading.RLock(), self._connect()
        return self._connection

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        if self.is_gone():
            raise unusable(self.name, "it was deleted or replaced while in use", "Start the work again.")
        try:
            connection = self._own()
            with self._lock:
                if connection.in_transaction:  # a finalizer or a signal handler, in the middle of ours
                    raise sqlite3.OperationalError("a transaction is open")
                with connection:  # around BEGIN too, so that Ctrl-C cannot leave the file locked
                    connection.execute("BEGIN IMMEDIATE")
                    yield _Transaction(connection, self.now())
        except sqlite3.Error as error:
            raise self._refusal(error) from error

    def rows(self, sql: str, values: Values = ()) -> list[Row]:
        with self._errors():
            connection = self._own()
            with self._lock:
                return connection.execute(sql, values).fetchall()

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
        connection = self._own()
        with self._lock:
            connection.close()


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
