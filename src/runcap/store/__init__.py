"""The ledger, runs and checkpoints, on SQLite or PostgreSQL."""

from runcap.store._breakers import Breaker
from runcap.store._breakers import Policy as BreakerPolicy
from runcap.store._journal import ToolHealth
from runcap.store._ledger import ALL, Charge, Health, Latch, Position, Settled
from runcap.store._prune import prune_if_due
from runcap.store._rows import CallRow, Entry, NewEntry, RunRow, ToolRow, ToolState
from runcap.store._runs import LIMIT_COLUMNS, Ending, Nesting, Opened, check_epoch
from runcap.store._store import Store, close_stores, is_postgres, open_store, store_location
from runcap.store._usage import Allowance, zone_of

__all__ = [
    "ALL",
    "LIMIT_COLUMNS",
    "Allowance",
    "Breaker",
    "BreakerPolicy",
    "CallRow",
    "Charge",
    "Ending",
    "Entry",
    "Health",
    "Latch",
    "Nesting",
    "NewEntry",
    "Opened",
    "Position",
    "RunRow",
    "Settled",
    "Store",
    "ToolHealth",
    "ToolRow",
    "ToolState",
    "check_epoch",
    "close_stores",
    "is_postgres",
    "open_store",
    "prune_if_due",
    "store_location",
    "zone_of",
]
