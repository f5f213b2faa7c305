"""Which alerts are due, and their delivery. Nothing here may raise into a call, or delay one."""

from runcap._errors import Stopped
from runcap._settings import Settings
from runcap.store import RunRow, Settled, Store


def call_settled(store: Store, settings: Settings, settled: Settled, breaker: str) -> None:
    pass


def run_stopped(store: Store, settings: Settings, run: RunRow, stop: Stopped) -> None:
    pass
