"""A cap inside a generator binds its calls, wherever it is resumed, and leaves nothing behind."""

import asyncio
import contextlib
import itertools
from decimal import Decimal

import httpx2
import pytest
from guarded import bare, post, refusal, stored
from starlette.concurrency import iterate_in_threadpool

import runcap
from runcap.testing import Reply

pytestmark = pytest.mark.usefixtures("fake")


@contextlib.contextmanager
def in_a_helper(**limits):
    with runcap.cap(**limits) as run:
        yield run


@pytest.mark.parametrize("cap", [runcap.cap, in_a_helper])
def test_streaming_handler(fake, cap):
    def handler():
        with cap(usd="0.10"), bare() as http:
            for number in range(50):
                yield post(http, text=f"Part {number}").text

    async def serve():
        async with runcap.cap(usd=5):
            return [part async for part in iterate_in_threadpool(handler())]

    fake.script = Reply("Done.", output_tokens=1_000)
    assert refusal(asyncio.run, serve()).scope == "run"
    assert Decimal("0.05") < fake.bill <= Decimal("0.10")


@pytest.mark.parametrize("keeps_them", [False, True])
def test_a_consumer_that_breaks_out_of_async_generators_is_left_as_it_was(keeps_them):
    async def answers(http):
        async with runcap.cap(usd=1) as run:
            runs.append(run)
            await asyncio.gather(post(http), post(http))
            yield
            yield

    async def consume():
        async with bare(httpx2.AsyncClient) as http:
            for _ in range(10):
                generator = answers(http)
                kept.extend([generator] * keeps_them)
                async for _ in generator:
                    break
            with pytest.raises(runcap.Stopped, match="outside any run"):
                await post(http)

    runs, kept = [], []
    asyncio.run(consume())
    assert [(run.steps, stored(run).parent) for run in runs] == [(2, None)] * 10


def test_interleaved_generators_and_their_consumer_each_keep_their_own_run():
    def answers():
        with runcap.cap(usd=1) as run:
            for _ in range(2):
                with runcap.cap() as inner:
                    yield run
                    post(http)
                post(http)
                assert (inner.steps, stored(inner).parent) == (1, run.id)

    with runcap.cap(usd=5) as outer, bare() as http:
        for runs in itertools.zip_longest(answers(), answers()):  # noqa: B007
            post(http)
    assert [(run.steps, stored(run).parent) for run in runs] == [(2, outer.id)] * 2
    assert outer.steps == 2


def test_an_async_generator_keeps_its_cap_when_each_step_is_another_task():
    async def answers():
        async with runcap.cap(steps=1), bare(httpx2.AsyncClient) as http:
            while True:
                yield await post(http)

    async def consume():
        generator = answers()
        for _ in range(2):
            await asyncio.ensure_future(anext(generator))

    assert refusal(asyncio.run, consume()).reason == "steps"


@pytest.fixture
def capped(fake):
    with runcap.cap(usd=0) as run:
        yield run


def test_a_fixture_binds_its_test_and_the_caps_inside_it(capped):
    with runcap.cap(usd=5):
        assert refusal(post, bare()).scope == f"ancestor:{capped.id}"


def test_a_context_manager_binds_its_consumer():
    @contextlib.asynccontextmanager
    async def nothing_to_spend():
        async with runcap.cap(usd=0):
            yield

    async def consume():
        async with runcap.cap(usd=5), contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(nothing_to_spend())
            await post(bare(httpx2.AsyncClient))

    assert refusal(asyncio.run, consume()).limit_usd == 0
    with runcap.cap(usd=5), in_a_helper(usd=0):
        assert refusal(post, bare()).limit_usd == 0


def test_a_generator_driven_by_hand_binds_a_consumer_that_has_no_run():
    def set_up():
        with runcap.cap(usd=1) as run:
            yield run

    generator = set_up()
    run = next(generator)
    post(bare())
    generator.close()
    assert (run.steps, refusal(post, bare()).reason) == (1, "no_run")
