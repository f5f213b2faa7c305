"""Embeddings, which no script drives. The same input always gets the same vector."""

import base64
import random
import struct

from runcap.testing._api import Rejected
from runcap.testing._cache import encode
from runcap.testing._record import Json

_DIMENSIONS = 8


def embed(endpoint: str, model: str, body: Json, tokens: int) -> Json:
    if endpoint == "embeddings":
        return _openai(model, body, tokens)
    if endpoint == "predict":
        return _vertex(body, tokens)
    asked = body["requests"] if endpoint == "batchEmbedContents" else [body]
    vectors = []
    for each in asked:
        config = each.get("embedContentConfig") or each
        vectors.append({"values": _vector(each["content"], config.get("outputDimensionality"))})
    reply: Json = {"embedding": vectors[0]} if endpoint == "embedContent" else {"embeddings": vectors}
    return reply | {"usageMetadata": {"promptTokenCount": tokens}}


def _openai(model: str, body: Json, tokens: int) -> Json:
    given = body["input"]
    if not given:
        raise Rejected("'input' must not be empty.")
    data = []
    for index, item in enumerate([given] if isinstance(given, str) or isinstance(given[0], int) else given):
        vector = _vector(item, body.get("dimensions"))
        packed = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        embedding = packed if body.get("encoding_format") == "base64" else vector
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    # Mistral's SDK requires the id.
    return {"id": "embd", "object": "list", "data": data, "model": model, "usage": usage}


def _vertex(body: Json, tokens: int) -> Json:
    """Vertex reports the tokens of each input, so the total is shared out."""
    instances, dimensions = body["instances"], (body.get("parameters") or {}).get("outputDimensionality")
    predictions = []
    for index, instance in enumerate(instances):
        statistics = {"token_count": (tokens + index) // len(instances), "truncated": False}
        vector = _vector(instance["content"], dimensions)
        predictions.append({"embeddings": {"values": vector, "statistics": statistics}})
    return {"predictions": predictions}


def _vector(item: object, dimensions: int | None) -> list[float]:
    seeded = random.Random(encode(item))
    return [seeded.uniform(-1, 1) for _ in range(dimensions or _DIMENSIONS)]
