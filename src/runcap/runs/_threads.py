"""Warnings for work that escapes the cap around a pool. Only `install` makes a run follow its workers.

They are only warnings, since a server's workers rightly have runs of their own.
"""

import logging
import sys
import threading
import weakref

from runcap.runs._live import LiveRun
from runcap.runs._process import installation

log = logging.getLogger("runcap")

_PARENTS_CAPS = (
    "SELECT runs.id FROM owners JOIN runs ON runs.owner = owners.id WHERE pid = ? AND kind = 'cap'"
    " AND (limit_nanos IS NOT NULL OR limit_tokens IS NOT NULL) LIMIT 20"
)

_main_caps: weakref.WeakSet[LiveRun] = weakref.WeakSet()
_lock = threading.Lock()
_last_warned_of = ""


def note(run: LiveRun) -> None:
    limits = run.row.limit_nanos is not None or run.row.limit_tokens is not None
    if limits and run.row.kind == "cap" and threading.current_thread() is threading.main_thread():
        with _lock:
            _main_caps.add(run)


def warn_if_apart(parent: LiveRun | None) -> None:
    """Warn, once for each cap, that a run is opened in a thread which the main thread's cap does not bind."""
    if parent or not _main_caps or threading.current_thread() is threading.main_thread() or installation():
        return
    with _lock:
        around = [run for run in _main_caps if run.row.ended is None]
        _main_caps.clear()
    if around:
        log.warning(
            "A run was opened in a thread, so the cap %s of the main thread does not bind it. To nest it,"
            " call runcap.install() first, or start the work as"
            " pool.submit(contextvars.copy_context().run, work).",
            around[0].id,
        )


def parent_process_id() -> int | None:
    """The process that started this worker, unless `install` has it hand its runs over."""
    multiprocessing = sys.modules.get("multiprocessing")
    parent = multiprocessing.parent_process() if multiprocessing and not installation() else None
    return parent.pid if parent else None


def warn_if_parent_is_capped(run: LiveRun, pid: int) -> None:
    """Warn that a worker spends outside a cap which the process that started it has open."""
    global _last_warned_of
    apart = [id for (id,) in run.store.database.rows(_PARENTS_CAPS, (pid,)) if id not in run.chain]
    if apart and _last_warned_of not in apart:
        _last_warned_of = apart[0]
        log.warning(
            "This worker process spends in run %s, so the cap %s of its parent does not bind it. Call"
            " runcap.install() in the parent: work is then bound by the run that submitted it.",
            run.id,
            apart[0],
        )
