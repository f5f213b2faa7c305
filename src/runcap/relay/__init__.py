"""Drives one HTTP request through the gate. It knows no HTTP library: each has an adapter."""

from runcap.relay._adapter import Failure, HttpAdapter, HttpResponse
from runcap.relay._exchange import Exchange

__all__ = ["Exchange", "Failure", "HttpAdapter", "HttpResponse"]
