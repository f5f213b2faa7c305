"""The life of one request: read it, check it, ask the script, bill it, answer it.

All of this runs on the server's one thread, so nothing here needs a lock.
"""

import asyncio
import inspect
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from aiohttp import web

from runcap.testing._answer import endless, fit
from runcap.testing._anthropic import Messages
from runcap.testing._api import Api, Prompt, Rejected, merge
from runcap.testing._cache import BYTES_PER_TOKEN, Cache
from runcap.testing._chat import Chat
from runcap.testing._delivery import Delivery
from runcap.testing._rates import Charge, PriceList, Tokens
from runcap.testing._record import Request
from runcap.testing._responses import Responses
from runcap.testing._script import Fault, Gate, Reply, Script, as_reply, player
from runcap.testing._side_endpoints import FreeEndpoints, embeddings

MAX_BODY_BYTES = 200 * 2**20
POLL_SECONDS = 0.002


class Service:
    def __init__(self, script: Script, prices: PriceList, *, caching: bool, gzip: bool) -> None:
        self.play = player(script)
        self.requests: list[Request] = []
        self.script_error: BaseException | None = None
        self._prices = prices
        self._cache = Cache() if caching else None
        self._gzip = gzip
        self._free = FreeEndpoints(prices.models)
        self._apis: dict[str, Api] = {
            "messages": Messages(),
            "responses": Responses(),
            "chat/completions": Chat(),
        }
        self._gates: dict[int, asyncio.Task[None]] = {}

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = Request(http.method, http.path_qs, headers, time.monotonic())
        delivery = Delivery(http, request, self._gzip)
        # Any prefix may come before /v1, as it does behind a gateway.
        route = http.path.rpartition("/v1/")[2]
        from_anthropic = "anthropic-version" in headers or route.startswith("messages")
        api = self._apis.get(route) or self._apis["messages" if from_anthropic else "responses"]
        try:
            try:
                await self._route(http, route, api, request, delivery)
            except Rejected as rejection:
                self._record(request)
                await delivery.error(api, rejection.status, rejection.code, rejection.message)
        except ConnectionError:
            self._abandon(request)
        except asyncio.CancelledError:
            self._abandon(request)
            raise
        return delivery.response

    async def _route(
        self, http: web.BaseRequest, route: str, api: Api, request: Request, delivery: Delivery
    ) -> None:
        data = await _read(http)
        request.size = len(data)
        tokens = max(len(data) // BYTES_PER_TOKEN, 1)
        is_paid = http.method == "POST" and (route in self._apis or route == "embeddings")
        if is_paid:
            request.api = api.name if route in self._apis else "openai-embeddings"
        with _malformed_is_rejected():
            if is_paid or (data and http.content_type == "application/json"):
                self._parse(request, data)
            if is_paid and not request.model:
                raise Rejected("model: Field required")
            if not is_paid:
                body = self._free.answer(request, route, data, tokens)
            elif route == "embeddings":
                body = embeddings(request.body, tokens)
                self._bill(request, Charge(request.body["model"], [Tokens(tokens)]))
            else:
                prompt = api.read(request)
        if request.api == api.name:
            return await self._generate(api, prompt, tokens + prompt.held_tokens, request, delivery)
        self._record(request)
        return await delivery.whole(body)

    def _parse(self, request: Request, data: bytes) -> None:
        body = json.loads(data)
        model = body.get("model")
        request.body, request.stream = body, bool(body.get("stream"))
        request.model = model if isinstance(model, str) else None
        # A conversation repeats itself in every request. Sharing the repeats keeps the records small.
        earlier = self.requests[-1].body if self.requests else {}
        for name in ("messages", "input"):
            if isinstance(body.get(name), list) and isinstance(earlier.get(name), list):
                for index, (old, new) in enumerate(zip(earlier[name], body[name], strict=False)):
                    if old == new:
                        body[name][index] = old

    async def _generate(
        self, api: Api, prompt: Prompt, total: int, request: Request, delivery: Delivery
    ) -> None:
        with self._script_errors_are_kept():
            item = self.play(request)
            item = await item if inspect.isawaitable(item) else item
            fault, scripted = (item, item.reply) if isinstance(item, Fault) else (None, as_reply(item))
        if fault and fault.kind == "status":
            self._record(request)
            await self._wait(scripted)
            delivery.response.headers.update(fault.headers)
            message = fault.message or f"The provider answered {fault.http_status}."
            return await delivery.error(api, fault.http_status, fault.code, message)

        with self._script_errors_are_kept():
            is_endless = fault and fault.kind == "endless"
            answer = endless(scripted.text, request) if is_endless else fit(scripted, request)
            total = total if scripted.input_tokens is None else scripted.input_tokens
            tokens, entries = self._cache.split(prompt.chain, total) if self._cache else (Tokens(total), [])
            reply = api.reply(prompt, answer, replace(tokens, output=answer.output_tokens))
            reply = merge(merge(reply, scripted.extra), {"usage": scripted.usage})
            charge = api.charge(reply)
            if not scripted.report_usage:
                del reply["usage"]
            self._bill(request, charge)
        self._record(request)
        await self._wait(scripted)
        if self._cache:
            self._cache.keep(entries)
        events = api.events(prompt, answer, reply) if request.stream else None
        return await delivery.reply(api, reply, events, fault, scripted.pace)

    def _record(self, request: Request) -> None:
        """Done after billing, so that a test which sees a request also sees what it cost."""
        self.requests.append(request)

    def _abandon(self, request: Request) -> None:
        request.abandoned = True
        if request not in reversed(self.requests):
            self._record(request)

    def _bill(self, request: Request, charge: Charge) -> None:
        request.usd = self._prices.usd(charge)
        request.input_tokens = sum(call.input for call in charge.calls)
        request.cache_read_tokens = sum(call.cache_read for call in charge.calls)
        request.cache_write_tokens = sum(call.cache_write for call in charge.calls)
        request.output_tokens = sum(call.output for call in charge.calls)

    async def _wait(self, reply: Reply) -> None:
        if reply.gate is not None and not reply.gate.is_set():
            # One watcher for each gate, however many requests wait at it.
            watcher = self._gates.get(id(reply.gate))
            if watcher is None or watcher.done():
                watcher = self._gates[id(reply.gate)] = asyncio.create_task(_until_set(reply.gate))
            await asyncio.shield(watcher)
        if reply.delay:
            await asyncio.sleep(reply.delay)

    @contextmanager
    def _script_errors_are_kept(self) -> Iterator[None]:
        """The client gets a 400, which it will not retry, and the test gets the exception at `close`."""
        try:
            yield
        except asyncio.CancelledError:
            raise
        # Not only Exception: pytest.fail raises past it.
        except BaseException as error:
            self.script_error = self.script_error or error
            raise Rejected(f"The fake provider's script failed: {error!r}") from error


async def _read(http: web.BaseRequest) -> bytes:
    chunks, size = [], 0
    async for chunk in http.content.iter_any():
        chunks.append(chunk)
        size += len(chunk)
        if max(size, http.content_length or 0) > MAX_BODY_BYTES:
            raise Rejected(f"The request is larger than {MAX_BODY_BYTES // 2**20} MB.", 413)
    return b"".join(chunks)


async def _until_set(gate: Gate) -> None:
    while not gate.is_set():
        await asyncio.sleep(POLL_SECONDS)


@contextmanager
def _malformed_is_rejected() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise Rejected(f"{error.args[0]}: Field required") from error
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise Rejected(f"The request body is malformed: {error}") from error
