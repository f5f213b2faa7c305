"""Output schemas, as each API is sent them."""

import pytest
from pydantic import BaseModel, Field

from runcap.wire import Api, Prompt, api_for, dialect


class Source(BaseModel):
    title: str


class Brief(BaseModel):
    score: int = Field(ge=1)
    sources: list[Source] = []


class Tally(BaseModel):
    counts: dict[str, int]


def request(api, output, **extra):
    return dialect(api).request(
        Prompt(
            model="m",
            system=None,
            tools=[],
            history=dialect(api).user("hi"),
            output_schema=output.model_json_schema(),
            stream=False,
            closing=False,
            host="host",
            extra=extra,
        )
    )


def test_anthropic_gets_closed_objects_and_constraints_in_words():
    config = request(Api.ANTHROPIC, Brief, effort="low")["output_config"]
    schema = config["format"]["schema"]
    assert config["effort"] == "low" and schema["required"] == ["score"]
    assert schema["additionalProperties"] is schema["$defs"]["Source"]["additionalProperties"] is False
    assert schema["properties"]["score"] == {
        "title": "Score",
        "type": "integer",
        "description": '{"minimum":1}',
    }


def test_openai_is_strict_unless_the_schema_allows_any_key():
    strict = request(Api.RESPONSES, Brief)["text"]["format"]
    assert strict["strict"] and strict["schema"]["required"] == ["score", "sources"]
    loose = request(Api.CHAT, Tally)["response_format"]["json_schema"]
    assert not loose["strict"] and loose["schema"] == Tally.model_json_schema()


@pytest.mark.parametrize(
    ("model", "api"),
    [("claude-opus-5-5", Api.ANTHROPIC), ("gpt-6.1-sol", Api.RESPONSES), ("gpt-oss-20b", Api.CHAT)],
)
def test_a_models_name_picks_its_api(model, api):
    assert api_for(model) is api
