"""What a model's name tells."""

import re
from functools import lru_cache

_OPENAI = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|codex-|computer-use|o\d+(-|:|$))")
_GPT_VERSION = re.compile(r"\bgpt-(\d)(?:\.(\d+))?(?!\d)")
_SEARCHES = re.compile(r"-search-(preview|api)|deep-research|:online$|(^|/)(compound|sonar)(-|$)")

# Models that reject a cap of 16,000: (name, largest output cap, window that prompt and cap must share).
_SMALL = (
    (r"gpt-4(-0314|-0613)?(:|$)", 8_192, 8_192),
    (r"gpt-4-32k", 32_768, 32_768),
    (r"gpt-3\.?5-turbo-(0301|0613)", 4_096, 4_096),
    (r"gpt-3\.?5-turbo-16k", 16_385, 16_385),
    (r"gpt-3\.?5", 4_096, 16_385),
    (r"gpt-4-(turbo|vision|\d{4}-)|gpt-4o-2024-05-13|claude-(2|3-(haiku|sonnet|opus))", 4_096, None),
    (r"computer-use-preview", 1_024, None),
    (r"command-r", 4_000, None),
    (r"command-a", 8_000, None),
    (r"llama3-\d+b-8192|gemma-?2", 8_192, 8_192),
    (r"claude-3[-.]5|deepseek-chat|gemini-(1\.5|2\.0)|llama-4-", 8_192, None),
)


def is_openai(model: str) -> bool:
    """Whether this is one of the families that only OpenAI and its resellers serve."""
    return bool(_OPENAI.match(model.lower()))


def gpt_version(model: str) -> tuple[int, int]:
    """(5, 6) for gpt-5.6-sol; (0, 0) for a model of another family."""
    found = _GPT_VERSION.search(model.lower())
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def searches_by_itself(model: str) -> bool:
    return bool(_SEARCHES.search(model.lower()))


@lru_cache(maxsize=256)
def output_limits(model: str) -> tuple[int | None, int | None]:
    """The largest output cap and the window that it shares with the prompt, where they are small."""
    name = model.lower().removeprefix("ft:").rpartition("/")[2]
    return next(((cap, window) for pattern, cap, window in _SMALL if re.match(pattern, name)), (None, None))
