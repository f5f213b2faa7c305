"""Checks AWS Signature Version 4, so that a request which was edited after signing is refused."""

import hashlib
import hmac
import re
from urllib.parse import quote

from runcap.testing._api import KEY, Rejected
from runcap.testing._record import Request

_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    rf"{_ALGORITHM} Credential=([^/]*)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)"
)


def check_signature(request: Request, raw_path: str, body: bytes) -> None:
    """Only the fake's own key can be checked in full, because it knows no other secret."""
    signed = _AUTHORIZATION.fullmatch(request.headers.get("authorization", ""))
    if signed is None:
        return
    key_id, scope, names, signature = signed.groups()
    body_hash = hashlib.sha256(body).hexdigest()
    valid = request.headers.get("x-amz-content-sha256", body_hash) == body_hash
    if key_id == KEY:
        canonical = _canonical_request(request, raw_path, names, body_hash)
        valid = valid and signature == _sign(canonical, request.headers.get("x-amz-date", ""), scope)
    if not valid:
        message = "The request signature we calculated does not match the signature you provided."
        raise Rejected(message, 403, "InvalidSignatureException")


def _canonical_request(request: Request, raw_path: str, names: str, body_hash: str) -> str:
    path, _, query = raw_path.partition("?")
    pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
    headers = (f"{name}:{' '.join(request.headers.get(name, '').split())}\n" for name in names.split(";"))
    # Every service but S3 encodes the path a second time.
    lines = [request.method, quote(path), "&".join(map("=".join, pairs)), "".join(headers), names, body_hash]
    return "\n".join(lines)


def _sign(canonical: str, date: str, scope: str) -> str:
    text = "\n".join([_ALGORITHM, date, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    key = f"AWS4{KEY}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
