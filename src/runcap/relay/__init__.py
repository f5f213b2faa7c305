"""Drives one HTTP request through the gate. It knows no HTTP library: each has an adapter."""

from runcap.relay._adapter import Detour, Failure, HttpAdapter, HttpResponse
from runcap.relay._blame import shortage_behind
from runcap.relay._exchange import Exchange, background_reads
from runcap.relay._relay import relay

__all__ = [
    "Detour",
    "Exchange",
    "Failure",
    "HttpAdapter",
    "HttpResponse",
    "background_reads",
    "relay",
    "shortage_behind",
]
