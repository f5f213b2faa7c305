"""A run follows no thread, so one that is opened in a worker thread escapes the cap around the pool."""

import logging
import threading
import weakref

from runcap.runs._live import LiveRun

log = logging.getLogger("runcap")

_main_caps: weakref.WeakSet[LiveRun] = weakref.WeakSet()
_lock = threading.Lock()


def note(run: LiveRun) -> None:
    limits = run.row.limit_nanos is not None or run.row.limit_tokens is not None
    if limits and run.row.kind == "cap" and threading.current_thread() is threading.main_thread():
        with _lock:
            _main_caps.add(run)


def warn_if_apart(parent: LiveRun | None) -> None:
    """Once for each cap. Only a warning, since a server's threads rightly have runs of their own."""
    if parent or not _main_caps or threading.current_thread() is threading.main_thread():
        return
    with _lock:
        around = [run for run in _main_caps if run.row.ended is None]
        _main_caps.clear()
    if around:
        log.warning(
            "A run was opened in a thread, so the cap %s of the main thread does not bind it. To nest it,"
            " start the work as pool.submit(contextvars.copy_context().run, work).",
            around[0].id,
        )
