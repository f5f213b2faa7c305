"""Reads one reply as it passes, and holds back its end until the call has been settled."""

import re
from dataclasses import replace

from runcap.wire._apis import dialect
from runcap.wire._failures import failure
from runcap.wire._json import Json, as_dicts, as_text, count_at, parse_object
from runcap.wire._request import Request
from runcap.wire._values import Api, Ending, ProviderError, Reply, Usage

# A carriage return ends an event only once the next byte shows that no line feed belongs to it.
_EVENT_END = re.compile(rb"\n\n|[\r\n]\r(?:\n|(?=[^\n]))")
_USUAL_EVENT = re.compile(rb"(?:event: ([\w.]++)\n)?data: ([^\r\n]*+)\n\n")
"""Nearly every event, found and split in one step."""
_IDLE_LINES = re.compile(rb"(?:(?::[^\r\n]*+)?(?:\r?\n|\r(?=[^\n])))*+")
_DONE = b"[DONE]"


class Meter:
    """Takes the decompressed bytes of one reply. Nothing in them can make it raise."""

    def __init__(self, request: Request, status: int, content_type: str, sent_cap: int | None = None) -> None:
        self._sent_cap = sent_cap
        self.status = status
        kind = content_type.lower()
        streams = "event-stream" in kind or (request.stream and "json" not in kind)
        self.is_stream = streams and 200 <= status < 300 and request.api is not Api.EMBEDDINGS
        self.done = False
        """Whether a stream's terminal event has been seen. An error event is one."""
        self._api = request.api
        self._hides_usage = request.adds_usage_chunk
        self._stream = dialect(request.api).stream() if self.is_stream else None
        self._held = bytearray()
        self._single_choice = request.choices == 1
        self._awaits_usage = False
        """Callers leave a Chat stream at its `finish_reason`, so that waits for the usage behind it."""
        self._late: list[bytes | bytearray] = []
        self._body = bytearray()
        self._error: ProviderError | None = None
        self._reply: Reply | None = None

    def feed(self, chunk: bytes) -> bytes:
        """Returns what may be passed on now: whole events, up to but without the terminal one."""
        if self.done:
            # Bytes must not overtake those that are still held.
            if self._held:
                self._held += chunk
            return b"" if self._held else chunk
        self._reply = None
        held = self._held
        searched = max(0, len(held) - 2)
        held += chunk
        if self._stream is None:
            self._body += chunk
            return b""
        passed: list[bytes | bytearray] = []
        start = 0
        while True:  # each turn takes one event
            if start >= searched and (found := _USUAL_EVENT.match(held, start)):
                shown = self._read_event(*found.groups(b""))
            elif found := _EVENT_END.search(held, max(start, searched)):
                shown = self._read_event(*_fields(bytes(held[start : found.end()])))
            if not found or self.done:
                break
            event, start = held[start : found.end()], found.end()
            (self._late if self._awaits_usage else passed).append(event if shown else _idle_lines(event, 0))
        # A keep-alive comment need not be followed by an empty line.
        idle = _idle_lines(held, start)
        (self._late if self._awaits_usage else passed).append(idle)
        del held[: start + len(idle)]
        return b"".join(passed)

    def rest(self) -> bytes:
        """Returns and forgets all that was held back."""
        self._reply = self.reply()
        held, self._late, self._held = b"".join([*self._late, self._held]), [], bytearray()
        return held

    def take_text(self) -> str:
        """The answer text that has streamed since this was last asked."""
        return self._stream.text.take() if self._stream else ""

    def take_output(self) -> str:
        """The same for all generated text: answer, thinking and tool arguments."""
        return self._stream.output.take() if self._stream else ""

    def reply(self) -> Reply:
        """What is known so far."""
        if self._reply is None:
            try:
                self._reply = self._read_stream() if self._stream else self._read_body()
            except RecursionError:
                self._reply = Reply()
            if self._hides_truncation(self._reply):
                self._reply = replace(self._reply, ending=Ending.TRUNCATED)
        return self._reply

    def _hides_truncation(self, reply: Reply) -> bool:
        """llama.cpp's Responses have no `incomplete_details`, and say "completed" at the cap too."""
        cannot_say = self._api is Api.RESPONSES and "incomplete_details" not in reply.body
        used_all = reply.usage is not None and reply.usage.output_tokens == self._sent_cap
        return cannot_say and used_all and reply.ending is Ending.DONE

    def _read_event(self, name: bytes, data: bytes) -> bool:
        """Whether the caller should see this event."""
        if not data or self._stream is None:
            return True
        if data.rstrip() == _DONE:
            self._stream.close()
            self.done |= self._stream.ended
            return True
        payload = parse_object(data)
        if name == b"error" and not (payload and (payload.get("error") or payload.get("type") == "error")):
            payload = {"error": payload or data.decode(errors="replace")}
        if payload is None:
            return True
        error = failure(self.status, payload)
        self._stream.add(payload)
        self._error = self._error or error
        self.done |= self._stream.ended or error is not None
        if self._hides_usage and self._single_choice:
            self._awaits_usage |= any(one.get("finish_reason") for one in as_dicts(payload.get("choices")))
        only_usage = payload.get("usage") and not payload.get("choices") and error is None
        return not (self._hides_usage and only_usage)

    def _read_stream(self) -> Reply:
        assert self._stream is not None
        # Some servers close the stream without the empty line that ends its last event.
        if not self.done and self._is_terminal(last := bytes(self._held)):
            self._read_event(*_fields(last))
        reply = dialect(self._api).read(self._stream.body())
        error = self._error or reply.error or failure(self.status, reply.body)
        calls = tuple(
            replace(call, arguments=self._stream.broken_arguments.get(call.id, call.arguments))
            for call in reply.tool_calls
        )
        usage = reply.usage if self._stream.usage_is_final else None
        return _judged(replace(reply, whole=self._stream.ended, usage=usage, tool_calls=calls), error)

    def _is_terminal(self, event: bytes) -> bool:
        data, trial = _fields(event)[1], dialect(self._api).stream()
        if data.rstrip() == _DONE:
            trial.close()
        else:
            trial.add(parse_object(data) or {})
        return trial.ended

    def _read_body(self) -> Reply:
        body = parse_object(self._body)
        error = failure(self.status, body, self._body[:2_000].decode(errors="replace"))
        if body is None:
            return Reply(error=error)
        reply = _read_embeddings(body) if self._api is Api.EMBEDDINGS else dialect(self._api).read(body)
        return _judged(reply, error or reply.error)


def _judged(reply: Reply, error: ProviderError | None) -> Reply:
    whole = reply.whole and error is None
    return replace(
        reply,
        whole=whole,
        error=error,
        ending=reply.ending if error is None else Ending.UNKNOWN,
        # No prompt is empty, so a count of zero is a placeholder.
        usage=reply.usage if reply.usage and reply.usage.input_tokens else None,
        model=as_text(reply.body.get("model")) or None,
    )


def _read_embeddings(body: Json) -> Reply:
    tokens = count_at(body, "usage", "prompt_tokens") or count_at(body, "usage", "total_tokens")
    return Reply(whole="data" in body, usage=Usage(input_tokens=tokens), ending=Ending.DONE, body=body)


def _idle_lines(data: bytes | bytearray, start: int) -> bytes:
    """The comments and empty lines at this place."""
    found = _IDLE_LINES.match(data, start)
    return bytes(found[0]) if found else b""


def _fields(event: bytes) -> tuple[bytes, bytes]:
    """An event's name and data."""
    name, data = b"", []
    for line in event.removeprefix(b"\xef\xbb\xbf").splitlines():
        if line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
        elif line.startswith(b"event:"):
            name = line[6:].strip()
    return name, b"\n".join(data)
