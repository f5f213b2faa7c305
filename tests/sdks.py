"""One question through each cloud's real SDK, with no retries. They need the `provider` fixture.

`SDKS[name](provider.url).ask("hi", stream=True)` makes a call. Its `client` may be replaced by a guarded one.
Each SDK is imported only when it is used.
"""

from functools import cache, partial
from typing import NamedTuple

MODEL = "test-model"


class Said(NamedTuple):
    text: str
    input_tokens: int
    output_tokens: int


def gemini(**options):
    from google import genai

    return genai.Client(**options)


def vertex(location="global"):
    from google.oauth2.credentials import Credentials

    return gemini(vertexai=True, project="p", location=location, credentials=Credentials("fake-key"))


@cache
def _aws_loader():
    """Shared, because reading a service's description is most of the cost of a client."""
    from botocore.loaders import Loader

    return Loader()


def bedrock(attempts=1):
    import boto3
    import botocore.session
    from botocore.config import Config

    session = botocore.session.Session()
    session.register_component("data_loader", _aws_loader())
    config = Config(retries={"total_max_attempts": attempts})
    return boto3.Session(botocore_session=session).client("bedrock-runtime", config=config)


class Gemini:
    def __init__(self, url, make=gemini):
        self.client = make()

    def ask(self, text, *, cap=1000, stream=False, model=MODEL):
        models, asked = (
            self.client.models,
            {"model": model, "contents": text, "config": {"max_output_tokens": cap}},
        )
        chunks = (
            list(models.generate_content_stream(**asked)) if stream else [models.generate_content(**asked)]
        )
        usage = chunks[-1].usage_metadata
        output = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
        return Said("".join(chunk.text or "" for chunk in chunks), usage.prompt_token_count, output)


class Interactions:
    def __init__(self, url):
        self.client = gemini(http_options={"retry_options": {"attempts": 1}})

    def ask(self, text, *, cap=1000, stream=False, model=MODEL):
        config = {"max_output_tokens": cap}
        reply = self.client.interactions.create(
            model=model, input=text, generation_config=config, stream=stream
        )
        if stream:
            events = list(reply)
            deltas = [event.delta for event in events if event.event_type == "step.delta"]
            text, usage = (
                "".join(each.text for each in deltas if each.type == "text"),
                events[-1].interaction.usage,
            )
        else:
            text, usage = reply.output_text, reply.usage
        return Said(text, usage.total_input_tokens, usage.total_output_tokens + usage.total_thought_tokens)


class Converse:
    def __init__(self, url):
        self.client = bedrock()

    def ask(self, text, *, cap=1000, stream=False, model=MODEL):
        messages = [{"role": "user", "content": [{"text": text}]}]
        asked = {"modelId": model, "messages": messages, "inferenceConfig": {"maxTokens": cap}}
        if stream:
            events = list(self.client.converse_stream(**asked)["stream"])
            blocks = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
            usage = events[-1]["metadata"]["usage"]
        else:
            reply = self.client.converse(**asked)
            blocks, usage = reply["output"]["message"]["content"], reply["usage"]
        return Said(
            "".join(block.get("text", "") for block in blocks), usage["inputTokens"], usage["outputTokens"]
        )


class Claude:
    def __init__(self, url, name, **options):
        import anthropic

        self.client = getattr(anthropic, name)(max_retries=0, **options)

    def ask(self, text, *, cap=1000, stream=False, model=MODEL):
        asked = {"model": model, "max_tokens": cap, "messages": [{"role": "user", "content": text}]}
        if stream:
            with self.client.messages.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**asked)
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Said(text, reply.usage.input_tokens, reply.usage.output_tokens)


class _Chat:
    def ask(self, text, *, cap=1000, stream=False, model=MODEL):
        asked = {"model": model, "max_tokens": cap, "messages": [{"role": "user", "content": text}]}
        if stream:
            chunks, usage = self.stream(**asked)
            text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        else:
            reply = self.create(**asked)
            text, usage = reply.choices[0].message.content, reply.usage
        return Said(text, usage.prompt_tokens, usage.completion_tokens)

    def create(self, **asked):
        return self.client.chat.completions.create(**asked)


class Azure(_Chat):
    def __init__(self, url):
        import openai

        self.client = openai.AzureOpenAI(max_retries=0)

    def stream(self, **asked):
        chunks = list(self.create(**asked, stream=True, stream_options={"include_usage": True}))
        return chunks, chunks[-1].usage


class Groq(_Chat):
    def __init__(self, url):
        import groq

        self.client = groq.Groq(max_retries=0)

    def stream(self, **asked):
        chunks = list(self.create(**asked, stream=True))
        return chunks, chunks[-1].x_groq.usage


class Mistral(_Chat):
    def __init__(self, url):
        from mistralai.client import Mistral

        self.client = Mistral(server_url=url)

    def create(self, **asked):
        return self.client.chat.complete(**asked)

    def stream(self, **asked):
        chunks = [event.data for event in self.client.chat.stream(**asked)]
        return chunks, chunks[-1].usage


SDKS = {
    "gemini": Gemini,
    "gemini-vertex": partial(Gemini, make=vertex),
    "interactions": Interactions,
    "converse": Converse,
    "claude-bedrock": partial(Claude, name="AnthropicBedrock"),
    "claude-vertex": partial(Claude, name="AnthropicVertex", access_token="fake-key"),
    "azure": Azure,
    "groq": Groq,
    "mistral": Mistral,
}
