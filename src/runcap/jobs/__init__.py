"""Background jobs: the ledger says what has become of each, and DBOS delivers them to workers."""

from runcap.jobs._submit import Submitted, checked_task, submit, submit_all
from runcap.jobs._task_file import read_tasks
from runcap.jobs._worker import Worker

__all__ = ["Submitted", "Worker", "checked_task", "read_tasks", "submit", "submit_all"]
