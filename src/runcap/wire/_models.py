"""The table of models: what a model's name tells, apart from its price."""

import re
from functools import lru_cache
from typing import NamedTuple

from runcap._hosts import Host

DEFAULT_IMAGE_MODEL = "gpt-image-2.6-sunburst"
BEDROCK_MAKERS = (
    r"ai21|amazon|anthropic|cohere|deepseek|google|luma|meta|minimax|mistral|moonshot\w*|nvidia|openai|qwen"
    r"|stability|twelvelabs|writer|xai|zai"
)
"""A pattern for the part of a Bedrock model's id that names its maker."""

_OPENAI = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|codex-|computer-use|o\d+(-|:|$))")
_ANTHROPIC_OR_GOOGLE = re.compile(r"(^|[./])(claude|gemini)")
_MAKES_IMAGES = re.compile(r"gemini.*(image|banana|omni)")
_CLOUD_PREFIX = re.compile(r"^(arn:.*/)?((ai21|[a-z-]+)\.){1,2}(?=[a-z])")
"""Bedrock puts a region and a maker before a model's own name."""
_SEARCHES = re.compile(r"-search-(preview|api)|deep-research|:online$|(^|/)(compound|sonar)(-|$)")
_PICKED_BY_ROUTER = re.compile(r"(^|/)(auto|model-router)$")

_CLAUDE_IMAGE_TOKENS = 4_800
_TILED_MINI_IMAGE_TOKENS = 48_200
"""gpt-4o-mini bills 2,833 tokens an image and 5,667 for each of up to eight tiles."""

# Models that reject a cap of 16,000: (name, largest output cap, window that prompt and cap must share).
_SMALL = (
    (r"gpt-4(-0314|-0613)?(:|$)", 8_192, 8_192),
    (r"gpt-4-32k", 32_768, 32_768),
    (r"gpt-3\.?5-turbo-(0301|0613)", 4_096, 4_096),
    (r"gpt-3\.?5-turbo-16k", 16_385, 16_385),
    (r"gpt-3\.?5", 4_096, 16_385),
    (
        r"gpt-4-(turbo|vision|\d{4}-)|gpt-4o-2024-05-13|claude-(v?2|instant|3-(haiku|sonnet|opus))",
        4_096,
        None,
    ),
    (r"computer-use-preview", 1_024, None),
    (r"command-r", 4_000, None),
    (r"command-a", 8_000, None),
    (r"llama3-\d+b-(8192|instruct)|gemma-?2", 8_192, 8_192),
    (r"nova-(micro|lite|pro)-", 10_000, None),
    (r"jamba-|titan-text-lite|mixtral-8x7b-instruct-v0:", 4_096, None),
    (r"llama(3-\d|4)-\w+(-\w+)?-instruct-v|titan-text-express", 8_192, None),
    (r"claude-3[-.]5|deepseek-chat|gemini-(1\.5|2\.0)|llama-4-", 8_192, None),
)


class Model(NamedTuple):
    """What is known of a model at a host."""

    name: str
    strict: bool
    """Whether a field that is not known to be safe makes a request unbounded."""
    image_tokens: int | None
    """The most that an image counts, if that does not depend on its size."""
    is_routed: bool
    """A router picks the real model, or its price."""


@lru_cache(maxsize=256)
def model_at(name: str, host: Host) -> Model:
    name = _CLOUD_PREFIX.sub("", name.lower())
    image_tokens = None
    if "claude" in name:
        image_tokens = _CLAUDE_IMAGE_TOKENS
    elif "4o-mini" in name or (host.has_deployments and not name.startswith("gpt-")):
        image_tokens = _TILED_MINI_IMAGE_TOKENS
    # These makers keep adding fields that spend. A self-hosted server's own fields only steer its sampling.
    strict = host.strict or is_openai(name.rpartition("/")[2]) or bool(_ANTHROPIC_OR_GOOGLE.search(name))
    return Model(name, strict, image_tokens, host.is_router or bool(_PICKED_BY_ROUTER.search(name)))


def model_behind(deployment: str, stated: str) -> str:
    """A deployment's name need not tell its model, and then the one in the body is the best guess."""
    return deployment if is_openai(deployment) or not stated else stated


def is_openai(model: str) -> bool:
    """Whether this is one of the families that only OpenAI and its resellers serve."""
    return bool(_OPENAI.match(model.lower()))


def makes_images(model: str) -> bool:
    return bool(_MAKES_IMAGES.search(model))


def searches_by_itself(model: str) -> bool:
    return bool(_SEARCHES.search(model.lower()))


@lru_cache(maxsize=256)
def output_limits(model: str) -> tuple[int | None, int | None]:
    """The largest output cap and the window that it shares with the prompt, where they are small."""
    name = model.lower().removeprefix("ft:").rpartition("/")[2]
    return next(((cap, window) for pattern, cap, window in _SMALL if re.match(pattern, name)), (None, None))
