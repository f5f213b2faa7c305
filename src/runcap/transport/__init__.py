"""`guard` and `cap`: the gate, hooked into the SDKs at httpx2."""

from runcap.transport._cap import Run, cap
from runcap.transport._guard import enclosing_run, guard, http_client_of, pinned
from runcap.transport._transports import Pin

__all__ = ["Pin", "Run", "cap", "enclosing_run", "guard", "http_client_of", "pinned"]
