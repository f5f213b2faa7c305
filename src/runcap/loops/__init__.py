"""Tells a stuck run from a working one. Pure code: steps in, verdict out."""

from runcap.loops._answers import is_miss
from runcap.loops._babble import Babble
from runcap.loops._detector import detector
from runcap.loops._values import Call, Detector, Policy, Strict, Verdict, check_policy

__all__ = ["Babble", "Call", "Detector", "Policy", "Strict", "Verdict", "check_policy", "detector", "is_miss"]
