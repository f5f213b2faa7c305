"""The memory that tells which earlier request a new one continues.

A history is identified by a chain of hashes, one link per item, so each of its prefixes has a name too.
The request that a new one continues is the one remembered under the last link that is known. The latest
body of each conversation is also kept as bytes: a body that starts with them is parsed only from there.
Clients move their cache markers along the last few items, so with markers a shorter start is kept as well.
"""

import re
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from runcap.wire._apis import dialect
from runcap.wire._body import TOO_DEEP, Body, find_opening, fingerprint, parse_whole, split
from runcap.wire._bound import Bound, Setup, bound
from runcap.wire._json import Json, as_dict, as_dicts, as_text
from runcap.wire._recent import Recent
from runcap.wire._request import Conversation, Request
from runcap.wire._steps import Pending, follow
from runcap.wire._survey import Survey, may_compact, survey_items
from runcap.wire._values import Api, Reply, ToolStep, Turn, Unreadable

MAX_REQUESTS = 1_024
MAX_BODIES = 128
MAX_BYTES = 64 * 2**20
MAX_STORED_REPLIES = 8_192
MAX_MODEL_CHARS = 512
_LARGEST_OUTPUT_TOKENS = 128_000
_MARKED_ITEMS = 4
_HEAD_BYTES = 512

_CACHE_MARKER = re.compile(rb'"cache_control"\s*:\s*\{')
_LONG_LIFETIME = re.compile(rb'"ttl"\s*:\s*"\d+h"')
_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")
_CACHES: tuple[Literal["short", "long"] | None, ...] = (None, "short", "long")


@dataclass(slots=True)
class _Memory:
    """One request."""

    link: int
    bound: Bound
    pending: Pending
    setup_hash: int = 0
    cache: int = 0
    """An index into `_CACHES`, for the markers in a stored history."""
    conversation: Conversation | None = None


@dataclass(slots=True)
class _Start:
    """The bytes of a remembered request's history, with which a later one may begin."""

    root: int
    history: memoryview
    memory: _Memory
    cache: int
    head: int = field(init=False)
    """Its first bytes, hashed. Most histories differ there, and so need no closer look."""

    def __post_init__(self) -> None:
        self.head = hash(bytes(self.history[:_HEAD_BYTES])) if len(self.history) >= _HEAD_BYTES else 0


# History that a provider holds can be continued from any run, by the id of its last reply.
_stored: Recent[_Memory] = Recent(MAX_STORED_REPLIES, MAX_BYTES)
_stored_lock = threading.Lock()


class Conversations:
    """The metered requests of one run. Bounded and thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: Recent[_Memory] = Recent(MAX_REQUESTS, MAX_BYTES)
        self._bodies: Recent[_Start] = Recent(MAX_BODIES, MAX_BYTES)

    def read(self, api: Api, body: bytes, host: str, path: str, port: int | None = None) -> Request:
        """Raises `Unreadable` unless the body is a JSON object that names a model."""
        path = path.partition("?")[0].rstrip("/")
        try:
            if api is Api.EMBEDDINGS:
                request = _read_embeddings(body, host, path)
            else:
                request = self._read(api, body, host.lower(), path)
        except RecursionError:
            raise Unreadable(TOO_DEEP) from None
        request.port = port
        return request

    def answered(self, request: Request, reply: Reply) -> None:
        """Learn from a whole reply how large its request really was."""
        memory: _Memory | None = request.memory
        if memory is None or not request.takes_output_cap:
            return
        ids = {as_text(item.get("id")) for item in as_dicts(reply.body.get("output"))}
        with self._lock:
            if reply.usage:
                memory.bound.count(reply.usage)
                # The same history may have been sent again since, and either reply may be continued.
                for one in (memory, self._requests.get(memory.link) or memory):
                    one.bound.output_tokens = max(one.bound.output_tokens, reply.usage.output_tokens)
                    one.bound.output_ids = frozenset(ids - {""})
        _store(request, reply, memory)

    def _read(self, api: Api, raw: bytes, host: str, path: str) -> Request:
        key = api.history_field
        body, known = self._parse(raw, key, hash((api, host)))
        model = _model(body.fields, path)
        root, stored = _root(api, host, body.fields)
        links = [known.memory.link if known else root]
        for item in body.items:
            links.append(hash((links[-1], fingerprint(item))))
        earlier, start = self._longest_known(links, known)
        repeat = earlier is not None and start == len(body.items)
        earlier = earlier or stored
        items = body.items[start:]

        new = survey_items(items, model, host)
        if earlier is None and _stored_id(body.fields):
            new.hidden = "it continues history stored by the provider, which this process has not seen"
        elif earlier is stored and stored:
            # Even with nothing new, the stored reply becomes input.
            new.tokens += 1
        around = body.around
        setup_hash = hash((around, model))
        if earlier and earlier.setup_hash == setup_hash:
            setup = earlier.bound.setup
        else:
            setup = Setup.of({k: v for k, v in body.fields.items() if k != key}, model, host)
        with self._lock:
            before = replace(earlier.bound) if earlier else None
        steps, pending = follow(earlier.pending if earlier else Pending(), dialect(api).events(items))
        carried = known or stored
        marked = _cache(body.history[body.skipped :])
        cache = max(marked, carried.cache if carried else 0)
        memory = _Memory(links[-1], bound(before, new, setup, body.fields, host), pending, setup_hash)

        conversation, extends = self._remember(memory, earlier, repeat)
        if conversation.tip == memory.link and body.history and not _stored_id(body.fields):
            unmarked = self._before_markers(body, links, known, root) if marked else None
            self._keep(conversation, [unmarked, _Start(root, body.history, memory, cache)], len(raw))
        if earlier and not extends:
            steps = _all_steps(api, body, stored)
        request = _request(api, model, host, path, body, memory.bound)
        request.steps, request.conversation, request.memory = tuple(steps), conversation, memory
        request.cache = _CACHES[max(cache, _cache(around))]
        return request

    def _parse(self, raw: bytes, key: str, root: int) -> tuple[Body, _Start | None]:
        """The body, and the remembered request whose history was skipped in parsing it."""
        opening = find_opening(raw, key)
        if opening is None:
            return parse_whole(raw, key), None
        with self._lock:
            bodies = self._bodies.newest_first()
        heads = (0, hash(raw[opening.start : opening.start + _HEAD_BYTES]))
        for known in [one for one in bodies if one.head in heads]:
            history = known.history
            # The ends tell apart, at once, histories that share a long start.
            end = history[-256:]
            if (
                known.root == root
                and raw.startswith(end, opening.start + len(history) - len(end))
                and raw.startswith(history, opening.start)
                and (body := split(raw, opening, len(history)))
                and not _stored_id(body.fields)
            ):
                return body, known
        return split(raw, opening) or parse_whole(raw, key), None

    def _longest_known(self, links: list[int], known: _Start | None) -> tuple[_Memory | None, int]:
        with self._lock:
            for count in range(len(links) - 1, 0, -1):
                if memory := self._requests.get(links[count]):
                    return memory, count
            return (self._requests.get(links[0]) or known.memory) if known else None, 0

    def _before_markers(self, body: Body, links: list[int], known: _Start | None, root: int) -> _Start | None:
        memory, count = self._longest_known(links[:-_MARKED_ITEMS] or links[:1], known)
        if memory is None:
            return None
        history = body.history_through(count)
        return _Start(
            root, history, memory, max(_cache(history[body.skipped :]), known.cache if known else 0)
        )

    def _keep(self, conversation: Conversation, starts: list[_Start | None], size_bytes: int) -> None:
        with self._lock:
            for slot, start in enumerate(starts):
                if start:
                    self._bodies.put((conversation, slot), start, size_bytes)

    def _remember(self, memory: _Memory, earlier: _Memory | None, repeat: bool) -> tuple[Conversation, bool]:
        """The request's conversation, and whether that has seen the steps up to `earlier`."""
        with self._lock:
            ours = self._requests.get(earlier.link) if earlier else None
            conversation = ours.conversation if ours else None
            extends = (
                ours is not None and conversation is not None and (repeat or conversation.tip == ours.link)
            )
            if conversation is None or not extends:
                conversation = Conversation()
            if not (repeat and extends):
                conversation.tip = memory.link
            memory.conversation = conversation
            self._requests.put(memory.link, memory, memory.pending.size)
        return conversation, extends


def _request(api: Api, model: str, host: str, path: str, body: Body, known: Bound) -> Request:
    survey = known.history + known.setup.survey
    request = Request(
        api=api,
        model=model,
        host=host,
        path=path,
        time=time.time(),
        input_tokens=known.tokens_with_margin,
        unbounded=survey.unbounded or known.doubt,
        audio_input=survey.audio,
        searches=survey.searches,
        other_models=survey.models,
        image_model=survey.image_model,
        parsed=body,
    )
    if not request.takes_output_cap:
        request.unbounded = "compaction takes no output cap"
    elif may_compact(body.fields, request.input_tokens, request.output_cap or _LARGEST_OUTPUT_TOKENS):
        request.unbounded = "it may have the provider compact the history"
    return request


def _read_embeddings(raw: bytes, host: str, path: str) -> Request:
    body = parse_whole(raw, None)
    model = _model(body.fields, path)
    inputs = body.fields.get("input")
    survey = survey_items(as_dicts(inputs), model, host) if as_dicts(inputs) else Survey()
    # Some models wrap each input in a few tokens of their own.
    wrapping = 8 * (len(inputs) if isinstance(inputs, list) else 1)
    return Request(
        api=Api.EMBEDDINGS,
        model=model,
        host=host.lower(),
        path=path,
        time=time.time(),
        input_tokens=len(raw) + wrapping + survey.tokens,
        unbounded=survey.unbounded or survey.hidden,
        parsed=body,
    )


def _model(fields: Json, path: str) -> str:
    deployment = _DEPLOYMENT.search(path)
    model = as_text(fields.get("model")) or (deployment[1] if deployment else "")
    if not model:
        raise Unreadable("the request body names no model")
    if len(model) > MAX_MODEL_CHARS or not model.isprintable():
        raise Unreadable(f"the model's name is not printable text of at most {MAX_MODEL_CHARS} characters")
    return model


def _cache(data: bytes | memoryview) -> int:
    # Inside a JSON string every quote is escaped, so no prompt's text can match these.
    return 2 if _LONG_LIFETIME.search(data) else 1 if _CACHE_MARKER.search(data) else 0


def _conversation_id(fields: Json) -> str:
    conversation = fields.get("conversation")
    return as_text(conversation) or as_text(as_dict(conversation).get("id"))


def _stored_id(fields: Json) -> str:
    """Names the history on the provider's side that comes before the body's own."""
    previous = fields.get("previous_response_id") or as_dict(fields.get("thread")).get("previous_message_id")
    return str(previous or _conversation_id(fields))


def _root(api: Api, host: str, fields: Json) -> tuple[int, _Memory | None]:
    """The first link of a body's chain, and the stored history that it stands for."""
    stored_id = _stored_id(fields)
    if not stored_id:
        return hash((api, host)), None
    with _stored_lock:
        stored = _stored.get((host, stored_id))
    return hash((api, host, stored_id, stored.link if stored else 0)), stored


def _store(request: Request, reply: Reply, memory: _Memory) -> None:
    fields = request.parsed.fields
    thread = request.api is Api.ANTHROPIC and bool(fields.get("thread"))
    if not (thread or (request.api is Api.RESPONSES and fields.get("store") is not False)):
        return
    speech = dialect(request.api)
    _, pending = follow(memory.pending, speech.events(speech.assistant(reply)))
    # A thread keeps its system prompt and tools, cache markers and all.
    cache = _CACHES.index(request.cache) if thread else 0
    stored = _Memory(
        memory.link, memory.bound.as_stored(reply.usage, keeps_setup=thread), pending, cache=cache
    )
    with _stored_lock:
        for name in filter(None, (as_text(reply.body.get("id")), _conversation_id(fields))):
            _stored.put((request.host, name), stored, pending.size)


def _all_steps(api: Api, body: Body, stored: _Memory | None) -> list[ToolStep | Turn]:
    whole = split(body.raw, body.opening) if body.opening and body.skipped else None
    return follow(stored.pending if stored else Pending(), dialect(api).events((whole or body).items))[0]
