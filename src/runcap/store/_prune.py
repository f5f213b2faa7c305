"""Removing old transcripts and records."""

from runcap._settings import Settings
from runcap.store._database import Database


def prune_if_due(database: Database, settings: Settings) -> None:
    pass
