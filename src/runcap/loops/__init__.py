"""Tells a stuck run from a working one. Pure code: steps in, verdict out."""

from runcap.loops._babble import Babble
from runcap.loops._detector import Detector, detector
from runcap.loops._values import Call, Policy, Strict, Verdict, check_policy

__all__ = ["Babble", "Call", "Detector", "Policy", "Strict", "Verdict", "check_policy", "detector"]
