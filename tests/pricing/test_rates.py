"""The rates that are shown to people."""

from decimal import Decimal
from typing import get_args

from anthropic.types import Model

from runcap._settings import Price, Settings
from runcap.pricing import Pricer


def test_every_model_in_anthropics_sdk_has_a_price():
    names = [name for kind in get_args(Model) for name in get_args(kind)]
    assert names and all(Pricer(Settings()).describe(name).output > 0 for name in names)


def test_a_rate_names_its_source_and_its_surcharges():
    pricer = Pricer(Settings(prices={"mine": Price(input=1, output=2)}))
    haiku = pricer.describe("claude-haiku-5-5")
    assert (haiku.input, haiku.output) == (Decimal("0.1"), Decimal("0.5"))
    assert haiku.source.startswith("genai-prices")
    assert "above 100,000 input tokens: 0.5 in, 2.5 out" in haiku.notes
    assert pricer.describe("claude-opus-5-6").source == "runcap"
    assert pricer.describe("mine").source == 'runcap.toml [prices."mine"]'


def test_the_list_has_the_users_models_first_and_none_that_cannot_be_metered():
    models = [rate.model for rate in Pricer(Settings(prices={"mine": Price(input=1, output=2)})).known()]
    assert models[0] == "mine" and {"claude-opus-5-6", "gpt-6.1-sol"} <= set(models)
    assert "gpt-realtime" not in models
