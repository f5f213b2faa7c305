"""Output schemas, as each API is sent them."""

import pytest
from pydantic import BaseModel, Field

from runcap.agent.history import WRITERS, Prompt, choose_writer


class Source(BaseModel):
    title: str


class Brief(BaseModel):
    score: int = Field(ge=1)
    sources: list[Source] = []


class Tally(BaseModel):
    counts: dict[str, int]


def request(api, output, **extra):
    return WRITERS[api].request(
        Prompt(
            model="m",
            system=None,
            tools=[],
            history=WRITERS[api].user("hi"),
            output_schema=output.model_json_schema(),
            stream=False,
            closing=False,
            host="host",
            extra=extra,
        )
    )


def test_anthropic_gets_closed_objects_and_constraints_in_words():
    config = request("anthropic-messages", Brief, effort="low")["output_config"]
    schema = config["format"]["schema"]
    assert config["effort"] == "low" and schema["required"] == ["score"]
    assert schema["additionalProperties"] is schema["$defs"]["Source"]["additionalProperties"] is False
    assert schema["properties"]["score"] == {
        "title": "Score",
        "type": "integer",
        "description": '{"minimum":1}',
    }


def test_openai_is_strict_unless_the_schema_allows_any_key():
    strict = request("openai-responses", Brief)["text"]["format"]
    assert strict["strict"] and strict["schema"]["required"] == ["score", "sources"]
    loose = request("openai-chat", Tally)["response_format"]["json_schema"]
    assert not loose["strict"] and loose["schema"] == Tally.model_json_schema()


@pytest.mark.parametrize(
    ("model", "api"),
    [
        ("claude-opus-5-5", "anthropic-messages"),
        ("gpt-6.1-sol", "openai-responses"),
        ("gpt-oss-20b", "openai-chat"),
    ],
)
def test_a_models_name_picks_its_api(model, api):
    assert choose_writer(model, None, None).api == api
