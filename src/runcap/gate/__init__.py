"""Admit and settle one HTTP attempt. Every door goes through here, and nothing here touches the network."""

from runcap.gate._admit import WEBSOCKET, Counted, Target, Terms, admit, check_unmetered, metered_api
from runcap.gate._attempt import Attempt
from runcap.gate._fit import CLOSING_OUTPUT_TOKENS
from runcap.gate._hold import CLOSABLE
from runcap.gate._refusals import looping

__all__ = [
    "CLOSABLE",
    "CLOSING_OUTPUT_TOKENS",
    "WEBSOCKET",
    "Attempt",
    "Counted",
    "Target",
    "Terms",
    "admit",
    "check_unmetered",
    "looping",
    "metered_api",
]
