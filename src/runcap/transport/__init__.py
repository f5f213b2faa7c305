"""`install`, `guard` and `cap`: the gate, hooked into the HTTP libraries that the SDKs use."""

from runcap.transport._cap import Run, cap
from runcap.transport._capture import Pin
from runcap.transport._guard import enclosing_run, guard, http_client_of, pinned
from runcap.transport._install import install, separate_installation

__all__ = [
    "Pin",
    "Run",
    "cap",
    "enclosing_run",
    "guard",
    "http_client_of",
    "install",
    "pinned",
    "separate_installation",
]
