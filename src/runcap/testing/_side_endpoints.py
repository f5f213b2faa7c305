"""The endpoints that cost nothing: models, files and conversations."""

import time
from email.parser import BytesParser
from email.policy import HTTP

from runcap.testing._answer import MAX_OUTPUT_TOKENS
from runcap.testing._api import Rejected, new_id
from runcap.testing._record import Json, Request

_DATE = "2026-01-01T00:00:00Z"


class FreeEndpoints:
    """Both providers use these paths, so each object has the fields of both."""

    def __init__(self, models: list[str]) -> None:
        self._models = models
        self._files: dict[str, tuple[str, bytes]] = {}

    def answer(self, request: Request, route: str, data: bytes) -> Json | bytes:
        anthropic = "anthropic-version" in request.headers
        match request.method, *route.split("/"):
            case ("POST", "conversations"):
                return {"id": new_id("conv_"), "object": "conversation", "created_at": 0, "metadata": {}}
            case ("GET", "models"):
                return _page([_model(name) for name in self._models])
            case ("GET", "models", name):
                return _model(name)
            case ("POST", "files"):
                file_id = new_id("file_")
                self._files[file_id] = _upload(request, data)
                return self._file(file_id, anthropic)
            case ("GET", "files"):
                return _page([self._file(file_id, anthropic) for file_id in self._files])
            case ("GET", "files", file_id) if file_id in self._files:
                return self._file(file_id, anthropic)
            case ("GET", "files", file_id, "content") if file_id in self._files:
                return self._files[file_id][1]
            case ("DELETE", "files", file_id) if file_id in self._files:
                del self._files[file_id]
                return {"id": file_id, "type": "file_deleted", "object": "file", "deleted": True}
        raise Rejected(f"The fake provider has nothing at {request.method} {request.path}.", 404)

    def _file(self, file_id: str, anthropic: bool) -> Json:
        name, content = self._files[file_id]
        return {
            "id": file_id,
            "type": "file",
            "object": "file",
            "filename": name,
            "mime_type": "application/octet-stream",
            "size_bytes": len(content),
            "bytes": len(content),
            "created_at": _DATE if anthropic else int(time.time()),
            "purpose": "user_data",
            "status": "processed",
        }


def _upload(request: Request, data: bytes) -> tuple[str, bytes]:
    head = f"content-type: {request.headers.get('content-type')}\r\n\r\n".encode()
    for part in BytesParser(policy=HTTP).parsebytes(head + data).walk():
        name, content = part.get_filename(), part.get_payload(decode=True)
        if name and isinstance(content, bytes):
            return name, content
    raise Rejected("file: Field required")


def _model(name: str) -> Json:
    return {
        "id": name,
        "type": "model",
        "object": "model",
        "display_name": name,
        "created_at": _DATE,
        "created": 0,
        "owned_by": "system",
        "lifecycle": "active",
        "max_input_tokens": 1_000_000,
        "max_tokens": MAX_OUTPUT_TOKENS,
    }


def _page(items: list[Json]) -> Json:
    return {"object": "list", "data": items, "has_more": False}
