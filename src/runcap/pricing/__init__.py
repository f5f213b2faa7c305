"""Rates, the worst case of a request and the cost of a reply. No I/O."""

from runcap.pricing._pricer import Pricer, Quote, Rate

__all__ = ["Pricer", "Quote", "Rate"]
