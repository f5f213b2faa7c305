"""The dashboard: read-only pages over the store, served on loopback."""

from runcap.reports.dashboard._server import serve

__all__ = ["serve"]
