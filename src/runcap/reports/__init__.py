"""Reads what runs have left behind."""

from runcap.reports._recordings import Recording, judge, read_recordings, stored_recording

__all__ = ["Recording", "judge", "read_recordings", "stored_recording"]
