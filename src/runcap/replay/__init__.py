"""Recorded runs, from files or the store, and where a loop policy would have ended each."""

from runcap.replay._files import read_recordings
from runcap.replay._recording import Recording, judge, stored_recording

__all__ = ["Recording", "judge", "read_recordings", "stored_recording"]
