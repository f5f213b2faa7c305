"""What Amazon Bedrock's two APIs have in common: their paths, tiers, streams and errors."""

import re
from importlib.util import find_spec

from runcap.wire._framing import AwsEventStream, Framing
from runcap.wire._json import Json, as_text, count_at, dump
from runcap.wire._models import BEDROCK_MAKERS
from runcap.wire._protocol import Protocol
from runcap.wire._request import Request
from runcap.wire._values import Unreadable

MODEL_PATH = r"/model/(?P<model>.+)"
"""An id can be an ARN, with slashes of its own."""

_MODEL_ID = re.compile(rf"arn:aws[\w-]*:bedrock:|([a-z-]+\.)?({BEDROCK_MAKERS})\.")
_EXCEPTIONS = {403: "AccessDenied", 404: "ResourceNotFound", 429: "Throttling"}


class BedrockProtocol(Protocol):
    free_paths = r"/count-tokens$"
    always_strict = True
    surcharges_writes = True
    uses_account_tier = False

    def recognises(self, body: Json, model: str) -> bool:
        return super().recognises(body, model) or bool(_MODEL_ID.match(model))

    def read_bedrock_options(self, request: Request, tier: object, latency: object) -> None:
        request.stream = request.endpoint.path.endswith("-stream")
        request.tier = bedrock_tier(tier, latency)
        if request.stream and find_spec("botocore") is None:
            raise Unreadable(
                "reading Bedrock's streams needs botocore. Install it with: pip install botocore"
            )

    def count_path(self, request: Request) -> str:
        return f"{request.endpoint.path.rpartition('/')[0]}/count-tokens"

    def read_count(self, body: Json) -> int:
        return count_at(body, "inputTokens")

    def framing(self, content_type: str, request: Request) -> Framing | None:
        return AwsEventStream() if request.stream else None

    def error(self, message: str, code: str, status: int, is_stop: bool) -> Json:
        kind = _EXCEPTIONS.get(status, "ServiceUnavailable" if status >= 500 else "Validation")
        return {"__type": f"{kind}Exception", "message": message, "reason": code}

    def error_event(self, message: str, code: str, *, is_stop: bool = False) -> bytes:
        return AwsEventStream.exception("validationException", dump({"message": message, "reason": code}))


def bedrock_tier(tier: object, latency: object) -> str | None:
    name = as_text(tier) or None
    return "optimized" if latency == "optimized" and name != "priority" else name
