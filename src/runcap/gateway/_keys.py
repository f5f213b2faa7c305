"""`runcap gateway --keys`: who a request is from, and what she may ask of the company's account."""

from collections.abc import Iterable

from aiohttp import web

from runcap._hosts import KEY_HEADERS, LIST_OF_MODELS
from runcap._io import ASYNC
from runcap.gate import Attempt
from runcap.gateway._access import RequestRejected
from runcap.runs import with_store
from runcap.store import KEY_PREFIX, GatewayKey, open_store
from runcap.wire import Named, stored_ids_of


async def key_of(request: web.BaseRequest) -> GatewayKey:
    """The store is asked each time, so a revoked key is refused at once by every replica."""
    given = [value.rpartition(" ")[2] for name in KEY_HEADERS for value in request.headers.getall(name, ())]
    given += request.query.getall("key", ())
    ours = next((key for key in given if key.startswith(KEY_PREFIX)), None)
    if ours is None:
        got = "another kind of key" if any(given) else "no key"
        message = f"This gateway takes only its own keys, which start with {KEY_PREFIX}, and got {got}."
        raise RequestRejected(401, "key", f"{message} Send yours as the client's API key.")

    def look_up() -> tuple[GatewayKey | None, float]:
        store = open_store()
        key = store.keys.find(ours)
        return key, store.database.now() if key and key.expires else 0

    key, now = await with_store(ASYNC, None, look_up)
    if key is None or (state := key.state(now)) != "active":
        problem = f"Your key {key.name!r} is {state}" if key else "This key is not known here"
        raise RequestRejected(401, "key", f"{problem}. Ask whoever runs the gateway for a new one.")
    return key


def check_models(key: GatewayKey, models: Iterable[str]) -> None:
    for model in models:
        if not key.allows(model):
            message = f"Your key may not call {model!r:.100}. It may call: {', '.join(key.models)}."
            raise RequestRejected(403, "model", message)


async def check_stored(key: GatewayKey, named: Named) -> None:
    """A conversation must be known to be hers. Any other id may be a shared file's, or stand for nothing."""
    if not (ids := (named.stored_ids | {named.history}) - {""}):
        return
    holders = await with_store(ASYNC, None, lambda: open_store().keys.holders_of(ids))
    if set(holders.values()) - {key.holder} or (named.history and named.history not in holders):
        raise RequestRejected(
            403,
            "forbidden",
            "The provider's account is shared, so a call may continue only what was stored for your own key,"
            " through this gateway. Send the whole history, or start a new conversation.",
        )


async def note_stored(key: GatewayKey, attempt: Attempt) -> None:
    """This must end before the client has the whole reply, since her next call may go to another replica."""
    if attempt.reply and (ids := stored_ids_of(attempt.request, attempt.reply)):
        store = attempt.run.store
        await store.do(ASYNC, lambda: store.lease.write(lambda: store.keys.note_stored(key, ids)))


def check_lists_models(method: str, path: str) -> None:
    """For a request that is neither a model call nor a count. Files and conversations may be another's."""
    if method != "GET" or not LIST_OF_MODELS.fullmatch(path):
        raise RequestRejected(
            403,
            "forbidden",
            "The provider's account is shared, so this gateway passes only model calls, token counts and the"
            " list of models.",
        )
