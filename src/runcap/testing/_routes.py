"""Tells from a request's path which API it is for. Any prefix may come first, as behind a gateway."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from runcap.testing._anthropic import CloudMessages, Messages
from runcap.testing._api import Api
from runcap.testing._bedrock import Converse, Invoke
from runcap.testing._chat import Chat, GroqChat, MistralChat
from runcap.testing._gemini import Gemini, GeminiArray
from runcap.testing._interactions import Interactions
from runcap.testing._responses import Responses

Action = Literal["generate", "count", "embed", "free"]

_BEDROCK = re.compile(
    r"/model/(.+)/(converse|converse-stream|invoke|invoke-with-response-stream|count-tokens)$"
)
_GOOGLE = re.compile(r"/models/([^/]+):(\w+)$")
_AZURE = re.compile(r"/openai/(?:deployments/([^/]+)/)?(chat/completions|embeddings|responses.*)$")
_VERTEX_REGION = re.compile(r"/locations/(?!global/)")


@dataclass(frozen=True)
class Route:
    api: Api
    """It also gives an error its shape."""
    action: Action
    endpoint: str = ""
    model: str | None = None
    """Set if the path names it."""
    stream: bool | None = None
    """Set if the path decides it."""
    regional: bool = False


class Router:
    """Holds one instance of each API, since some of them remember conversations."""

    def __init__(self) -> None:
        self._messages, self._vertex, self._invoke = Messages(), CloudMessages(), Invoke()
        self._converse = Converse()
        self._responses = Responses()
        self._interactions = Interactions()

    def find(self, method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str]) -> Route:
        endpoint = path.rpartition("/v1/")[2]
        if method == "POST":
            if found := _BEDROCK.search(path):
                return self._on_bedrock(*found.groups())
            if found := _GOOGLE.search(path):
                return self._on_google(found[1], found[2], path, query)
            if path.endswith("/interactions"):
                return Route(self._interactions, "generate")
            deployment = None
            if found := _AZURE.search(path):
                deployment, endpoint = found.groups()
            routes: dict[str, tuple[Api, Action]] = {
                "messages": (self._messages, "generate"),
                "messages/count_tokens": (self._messages, "count"),
                "responses": (self._responses, "generate"),
                "responses/input_tokens": (self._responses, "count"),
                "chat/completions": (_chat_for(headers), "generate"),
                "embeddings": (self._responses, "embed"),
            }
            if endpoint in routes:
                return Route(*routes[endpoint], endpoint, deployment)
        if "x-goog-api-client" in headers:
            return Route(Gemini(), "free", endpoint)
        from_anthropic = "anthropic-version" in headers or endpoint.startswith("messages")
        return Route(self._messages if from_anthropic else self._responses, "free", endpoint)

    def _on_bedrock(self, model: str, verb: str) -> Route:
        api = self._converse if verb.startswith("converse") else self._invoke
        return Route(api, "count" if verb == "count-tokens" else "generate", verb, model, "stream" in verb)

    def _on_google(self, model: str, verb: str, path: str, query: Mapping[str, str]) -> Route:
        stream, on_vertex = verb.startswith("stream"), "/publishers/" in path
        if verb in ("rawPredict", "streamRawPredict"):
            if model == "count-tokens":
                return Route(self._vertex, "count")
            return Route(self._vertex, "generate", verb, model, stream, bool(_VERTEX_REGION.search(path)))
        actions: dict[str, Action] = {
            "generateContent": "generate",
            "streamGenerateContent": "generate",
            "countTokens": "count",
            "embedContent": "embed",
            "batchEmbedContents": "embed",
            "predict": "embed",
        }
        api = (Gemini if query.get("alt") == "sse" else GeminiArray)(on_vertex)
        return Route(api, actions.get(verb, "free"), verb, model, stream)


def _chat_for(headers: Mapping[str, str]) -> Chat:
    """These hosts share OpenAI's path, so their SDK or their name has to give them away."""
    caller = f"{headers.get('user-agent')} {headers.get('host')}".lower()
    return GroqChat() if "groq" in caller else MistralChat() if "mistral" in caller else Chat()
