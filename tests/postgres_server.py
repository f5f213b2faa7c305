"""A throwaway PostgreSQL server on loopback, from the installed binaries. Benchmarks use it too."""

import itertools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

START_SECONDS = 60


def binaries():
    """The folder with `initdb`, or None. Debian keeps it off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    initdb = shutil.which("initdb") or (debian and debian[-1])
    return Path(initdb).resolve().parent if initdb else None


class PostgresServer:
    """With `durable`, it writes through to the disk as a real one does."""

    def __init__(self, *, durable=False):
        self.password = secrets.token_hex(8)
        self._durable = durable
        self._names = (f"test{number}" for number in itertools.count())
        self._process = None
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="runcap-postgres-"))
        try:
            if self._user:
                shutil.chown(self._folder, self._user)
            (self._folder / "password").write_text(self.password)
            options = "-D data -U tester --pwfile=password -A scram-sha-256 -E UTF8 --no-locale --no-sync"
            assert self._spawn("initdb", options).wait(START_SECONDS) == 0, self.log()
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port = free.getsockname()[1]
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop(crash=True)
        shutil.rmtree(self._folder)

    def _spawn(self, program, options):
        with (self._folder / "log").open("a") as log:
            command = [binaries() / program, *options.split()]
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)

    def log(self):
        return (self._folder / "log").read_text()

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def start(self):
        import psycopg

        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={self._durable}"
        self._process = self._spawn("postgres", options)
        give_up = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < give_up:
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{self.log()}")

    def stop(self, *, crash=False):
        """With `crash`, it writes no checkpoint and has to recover from its log."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
            self._process.wait(START_SECONDS)

    @contextmanager
    def stopped(self, *, crash=False):
        self.stop(crash=crash)
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        first = psutil.Process(self._process.pid)
        first.suspend()
        processes = [first, *first.children()]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def execute(self, sql):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True, connect_timeout=10) as connection:
            connection.execute(sql)

    @contextmanager
    def database(self):
        """The URL of a new, empty database."""
        name = next(self._names)
        self.execute(f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")
