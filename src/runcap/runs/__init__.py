"""Open, nest, stop and find the current run."""

from runcap._status import EXEC_VARIABLE
from runcap.runs._current import Block, caller, current_run, enter, leave, parent_for, set_current_run
from runcap.runs._live import LiveRun
from runcap.runs._open import (
    STOPPED_ALL,
    Plan,
    ending_for,
    limit_columns,
    open_run,
    resume_run,
    stop,
    stop_all,
    stop_named,
    surroundings,
    task_hash,
    with_store,
)
from runcap.runs._tenants import (
    Balance,
    account_of,
    add_credit,
    refuse_inside_exec,
    remaining,
    remove_limit,
    set_limit,
)
from runcap.runs._words import how_to_raise, scope_of, stop_of, whose

__all__ = [
    "EXEC_VARIABLE",
    "STOPPED_ALL",
    "Balance",
    "Block",
    "LiveRun",
    "Plan",
    "account_of",
    "add_credit",
    "caller",
    "current_run",
    "ending_for",
    "enter",
    "how_to_raise",
    "leave",
    "limit_columns",
    "open_run",
    "parent_for",
    "refuse_inside_exec",
    "remaining",
    "remove_limit",
    "resume_run",
    "scope_of",
    "set_current_run",
    "set_limit",
    "stop",
    "stop_all",
    "stop_named",
    "stop_of",
    "surroundings",
    "task_hash",
    "whose",
    "with_store",
]
