import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from runcap.testing import FakeProvider, Reply, ToolCall

LONG = [{"role": "user", "content": "x" * 40_000}]
MORE = [*LONG, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "y" * 4000}]
CACHE = {"type": "ephemeral"}


def micros(request):
    return request.usd * 1_000_000


def sized(input_tokens=1000, **fields):
    return Reply("Done.", input_tokens=input_tokens, output_tokens=100, **fields)


def test_input_is_a_quarter_of_the_bytes_at_the_default_price(fake, call):
    fake.script = Reply("Done.", output_tokens=500)
    call(LONG)
    call(MORE)
    assert fake.requests[0].size == int(fake.requests[0].headers["content-length"])
    tokens = sum(request.size // 4 for request in fake.requests)
    assert fake.bill == Decimal(tokens * 3 + 1000 * 15) / 1_000_000


@pytest.mark.parametrize(
    ("model", "input_tokens", "usd"),
    [
        ("claude-opus-5-5", 1000, "0.006"),
        ("claude-opus-5-6", 900_000, "3.602"),
        ("claude-sonnet-5-5-20261001", 1000, "0.003"),
        ("claude-sonnet-5-6", 1000, "0.003"),
        ("claude-haiku-5-5", 100_000, "0.01005"),
        ("claude-haiku-5-5", 100_001, "0.0502505"),
        ("gpt-6.3-astra", 1000, "0.012"),
        ("gpt-6.1-sol", 272_000, "0.545"),
        ("gpt-6.1-sol", 300_000, "1.2015"),
        ("gpt-6-luna", 1000, "0.00015"),
        ("mine", 1000, "0.0007"),
    ],
)
def test_list_prices_and_long_context(model, input_tokens, usd):
    with FakeProvider(sized(input_tokens), prices={"mine": (0.5, 2)}, caching=False) as fake:
        fake.openai().responses.create(model=model, input="hi")
        assert fake.bill == Decimal(usd)


def test_tiers_and_regions_scale_the_bill(fake, claude, responses, chat):
    fake.script = sized()
    assert responses(model="gpt-6.1-sol", service_tier="fast").service_tier == "priority"
    chat(model="gpt-6.1-sol", service_tier="flex")
    claude(model="claude-opus-5-5", inference_geo="us", extra_body={"speed": "fast"})
    fake.script = sized(extra={"service_tier": "priority"})
    chat(model="gpt-6.1-sol")
    assert list(map(micros, fake.requests)) == [6000, 1500, 13_200, 6000]


def test_what_a_script_adds_to_the_usage_is_billed(fake, claude, responses, chat):
    fake.script = sized(usage={"server_tool_use": {"web_search_requests": 2}})
    assert claude().usage.server_tool_use.web_search_requests == 2
    fake.script = sized(extra={"tool_usage": {"web_search": {"num_requests": 3}}})
    responses()
    fake.script = sized(usage={"cost": Decimal("0.25")})
    assert chat().usage.cost == 0.25
    iterations = [
        {"type": "compaction", "input_tokens": 50_000, "output_tokens": 0},
        {"type": "advisor_message", "model": "claude-opus-5-5", "input_tokens": 1000, "output_tokens": 100},
    ]
    fake.script = sized(usage={"iterations": iterations})
    assert list(claude(stream=True))[-2].usage.iterations == iterations
    assert list(map(micros, fake.requests)) == [24_500, 34_500, 250_000, 156_000]


def test_a_reply_without_usage_is_still_billed(fake, call):
    fake.script = sized(report_usage=False)
    assert call().usage is None
    assert "output_tokens=100" not in str(list(call(stream=True))).replace("max_output_tokens", "")
    assert list(map(micros, fake.requests)) == [4500, 4500]


def test_several_choices_multiply_the_output(fake, chat):
    fake.script = sized()
    reply = chat(n=3)
    assert (len(reply.choices), reply.usage.completion_tokens, micros(fake.requests[0])) == (3, 300, 7500)


def test_embeddings_are_billed_for_their_input(fake):
    reply = fake.openai().embeddings.create(model="e", input=["a", "b", "a"], dimensions=4)
    first, second, third = (item.embedding for item in reply.data)
    assert first == third != second and len(first) == 4
    assert micros(fake.requests[0]) == reply.usage.prompt_tokens * 3 > 0


def test_anthropic_caches_only_when_asked(claude):
    assert [claude(LONG).usage.cache_creation_input_tokens for _ in range(2)] == [0, 0]
    assert claude(cache_control=CACHE).usage.cache_creation_input_tokens == 0, "too short to cache"


@pytest.mark.parametrize(("ttl", "write_rate"), [("5m", 5), ("1h", 8)])
def test_anthropic_reads_what_it_wrote(fake, claude, ttl, write_rate):
    options = {"model": "claude-opus-5-5", "cache_control": CACHE | {"ttl": ttl}}
    first, second = claude(LONG, **options).usage, claude(MORE, **options).usage
    assert second.cache_read_input_tokens == first.cache_creation_input_tokens > 10_000
    written = getattr(second.cache_creation, f"ephemeral_{ttl}_input_tokens")
    assert written == second.cache_creation_input_tokens > 1000
    assert second.input_tokens + written + second.cache_read_input_tokens == fake.requests[1].size // 4
    read = second.cache_read_input_tokens * Decimal("0.2")
    assert micros(fake.requests[1]) == second.input_tokens * 4 + written * write_rate + read + 2 * 20


def test_a_mark_may_move_from_block_to_block(claude):
    def marked(text):
        return {"role": "user", "content": [{"type": "text", "text": text, "cache_control": CACHE}]}

    written = claude([marked(LONG[0]["content"])]).usage.cache_creation_input_tokens
    assert claude([*MORE[:2], marked("more")]).usage.cache_read_input_tokens == written > 0


def test_a_new_tool_choice_loses_the_message_cache_and_keeps_the_systems(claude):
    system = [{"type": "text", "text": "s" * 8000, "cache_control": CACHE}]
    options = {"system": system, "tools": claude.tools, "cache_control": CACHE}
    claude(LONG, **options)
    assert 2000 < claude(MORE, tool_choice={"type": "none"}, **options).usage.cache_read_input_tokens < 2100


def test_openai_caches_unasked(fake, responses, chat):
    written = responses(LONG, model="gpt-6.1-sol").usage.input_tokens_details.cache_write_tokens
    assert micros(fake.requests[0]) == written * Decimal("2.5") + 3 * 2 + 2 * 10
    assert responses(MORE, model="gpt-6.1-sol").usage.input_tokens_details.cached_tokens == written
    assert chat(MORE).usage.prompt_tokens_details.cached_tokens == 0, "another model"
    assert chat(MORE).usage.prompt_tokens_details.cached_tokens > 11_000


def test_a_twelve_hour_write_costs_more(fake, responses):
    usage = responses(LONG, model="gpt-6.3-astra", prompt_cache_options={"ttl": "12h"}).usage
    written = usage.input_tokens_details.cache_write_tokens_details.ttl_12h_tokens
    assert micros(fake.requests[0]) == written * 16 + 3 * 8 + 2 * 40


def test_requests_sent_together_all_pay_to_write(fake, chat):
    gate = threading.Event()
    fake.script = Reply("Done.", gate=gate)
    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(chat, LONG)
        fake.wait_for_requests(3)
        gate.set()
    assert all(request.cache_write_tokens > 10_000 for request in fake.requests)


def test_caching_can_be_turned_off():
    with FakeProvider(caching=False) as fake:
        for _ in range(2):
            fake.openai().responses.create(model="gpt-6.1-sol", input=LONG)
        assert {(request.cache_read_tokens, request.cache_write_tokens) for request in fake.requests} == {
            (0, 0)
        }


def test_the_same_conversation_always_costs_the_same(fake, call):
    fake.script = Reply(thinking="Hm.", tool_calls=[ToolCall("search")])
    for _ in range(2):
        first = call()
        call([{"role": "user", "content": "hi"}, *call.said(first), *call.results(first)])
    assert fake.requests[1].usd == fake.requests[3].usd


def test_a_price_may_include_the_caches():
    with FakeProvider(sized(10_003), prices={"mine": (3, 15, 0.3, 3.75)}) as fake:
        for _ in range(2):
            fake.openai().responses.create(model="mine", input=LONG)
        assert list(map(micros, fake.requests)) == [37_500 + 1509, 3000 + 1509]
