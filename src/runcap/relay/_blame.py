"""Whether a failed attempt is the provider's fault. Only then does it count towards the breaker."""

import errno
import socket
import ssl
from collections.abc import Iterator

from runcap.relay._adapter import Failure

PATIENT_SECONDS = 30
"""A timeout that is shorter than this says more about the caller than about the provider."""
_OUR_ERRNOS = frozenset({errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL})
_MOST_CAUSES = 20


def is_providers_fault(error: BaseException, failure: Failure | None, silent_seconds: float) -> bool:
    """`silent_seconds` is how long the caller had been waiting for the provider's next byte."""
    if failure in (None, Failure.NOT_STARTED) or shortage_behind(error):
        return False
    causes = list(_causes(error))
    if failure is Failure.TIMEOUT or any(isinstance(cause, TimeoutError) for cause in causes):
        return silent_seconds >= PATIENT_SECONDS
    return not any(map(_is_callers_own, causes))


def _is_callers_own(error: BaseException) -> bool:
    """Its name look-ups, the certificates that it trusts, or a connection that it closed itself."""
    is_closed = getattr(error, "errno", None) == errno.EBADF or type(error).__name__ == "ClosedResourceError"
    return is_closed or isinstance(error, socket.gaierror | ssl.SSLCertVerificationError)


def shortage_behind(error: BaseException) -> OSError | None:
    """The lack of file handles, ports or memory on this machine that caused this error, if any."""
    return next(
        (one for one in _causes(error) if isinstance(one, OSError) and one.errno in _OUR_ERRNOS), None
    )


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Libraries wrap an error several times: they chain it, group it or pass it as an argument."""
    found = [error]
    for one in found:
        yield one
        inner = [one.__cause__, *one.args, *getattr(one, "exceptions", ())]
        found += [cause for cause in inner if isinstance(cause, BaseException)][: _MOST_CAUSES - len(found)]
