"""Tells a stuck run from a working one. Pure code: steps in, verdict out."""

from runcap.loops._detector import detector
from runcap.loops._results import is_miss
from runcap.loops._stream import StreamRepetition
from runcap.loops._values import Detector, Policy, Strict, ToolRequest, Verdict, check_policy

__all__ = [
    "Detector",
    "Policy",
    "StreamRepetition",
    "Strict",
    "ToolRequest",
    "Verdict",
    "check_policy",
    "detector",
    "is_miss",
]
