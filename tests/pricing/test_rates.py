"""The rates that are shown to people."""

from decimal import Decimal
from typing import get_args

import pytest
from anthropic.types import Model
from support import json_lines


@pytest.fixture
def prices(command, configure):
    configure("prices.mine = { input = 1, output = 2 }")
    return lambda *model: json_lines(command("prices", "--json", *model).out)


def amounts(shown, *names):
    return [Decimal(str(shown[name])) for name in names]


def test_every_model_in_anthropics_sdk_has_a_price(prices):
    names = [name for kind in get_args(Model) for name in get_args(kind)]
    assert names and all(amounts(*prices(name), "output")[0] > 0 for name in names)


@pytest.mark.parametrize(
    ("model", "rates"),
    [
        ("claude-opus-5-6", "4 20 0.20"),
        ("claude-sonnet-5-6", "2 10 0.10"),
        ("gpt-daybreak-blue-latest", "5 30 0.50"),
        ("gpt-daybreak-red-latest", "12.50 75 1.25"),
    ],
)
def test_models_that_the_table_lacks_have_their_list_prices(prices, model, rates):
    assert amounts(*prices(model), "input", "output", "cache_read") == list(map(Decimal, rates.split()))


def test_a_rate_names_its_source_and_its_surcharges(prices):
    [haiku] = prices("claude-haiku-5-5")
    assert amounts(haiku, "input", "output") == [Decimal("0.1"), Decimal("0.5")]
    assert haiku["source"].startswith("genai-prices")
    assert "above 100,000 input tokens: 0.5 in, 2.5 out" in haiku["notes"]
    assert prices("claude-opus-5-6")[0]["source"] == "runcap"
    assert prices("mine")[0]["source"] == 'runcap.toml [prices."mine"]'


def test_the_list_has_the_users_models_first_and_none_that_cannot_be_metered(prices):
    models = [shown["model"] for shown in prices()]
    assert models[0] == "mine" and {"claude-opus-5-6", "gpt-6.1-sol"} <= set(models)
    assert "gpt-realtime" not in models
