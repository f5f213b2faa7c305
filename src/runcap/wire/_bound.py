"""The upper bound on a request's input tokens.

There are two bounds, and a request gets the lower of those that apply.

- By size: the bytes of the body, with media counted by their own rules, plus an allowance for hidden
  prompts, plus the output of earlier replies, whose thinking may be replayed as a short signature.
- By report: the input and output that the provider counted for the request that this one continues,
  plus the size of what is new. It applies only while the old part is sure to be read as it was then.
"""

from dataclasses import dataclass, field, replace

from runcap.wire._body import fingerprint
from runcap.wire._json import Json, as_dict
from runcap.wire._media import image_tokens
from runcap.wire._survey import HIDDEN_PROMPT_TOKENS, Survey, survey_settings
from runcap.wire._values import Usage

OVERHEAD_TOKENS = 2_000
"""For chat templates, hidden system prompts and the instructions that come with tools."""
MARGIN_TOKENS = 256
"""With a hundredth of the count: for the seam after the counted part, and for hosts whose counts vary."""

# Fields that put nothing in the prompt.
_NEUTRAL = frozenset(
    """
    max_tokens max_completion_tokens max_output_tokens stream stream_options cache_control metadata
    client_metadata user safety_identifier prompt_cache_key prompt_cache_options prompt_cache_retention
    service_tier temperature top_p top_k seed n stop stop_sequences store include diagnostics thread
    previous_response_id tool_choice
    """.split()  # noqa: SIM905
)
# Fields that add to the prompt, and leave the rest of it as it was.
_ADDITIVE = frozenset(
    {"system", "instructions", "tools", "functions", "text", "response_format", "output_config"}
)


@dataclass(frozen=True, slots=True)
class Setup:
    """All of a request but its history."""

    survey: Survey
    prints: dict[str, int]
    tool_choice: str
    model: str

    @classmethod
    def of(cls, fields: Json, model: str, host: str) -> "Setup":
        prints = {key: fingerprint(value) for key, value in fields.items() if value is not None}
        prints = {key: value for key, value in prints.items() if key not in _NEUTRAL} | {"model": hash(model)}
        choice = fields.get("tool_choice") or "auto"
        mode = str(as_dict(choice).get("type", choice))
        survey = survey_settings(fields, model, host)
        return cls(survey, prints, mode if mode == "none" else str(choice), model)


@dataclass(slots=True)
class Bound:
    setup: Setup
    history: Survey
    """Of the whole history, with the output of the replies that were seen."""
    by_size_tokens: int
    tokens: int
    """The best bound; after the reply, the count."""
    doubt: str | None
    """Why `tokens` may be too low."""
    output_tokens: int = 0
    """The most that a reply to this history has had."""
    output_ids: frozenset[str] = field(default_factory=frozenset)
    changed_model: bool = False
    """Part of the history was surveyed for another model, to which an image may be far fewer tokens."""

    @property
    def tokens_with_margin(self) -> int:
        """The bound by size has its margin built in."""
        padded = self.tokens + MARGIN_TOKENS + self.tokens // 100
        return min(padded, self.by_size_tokens) if self.tokens <= self.by_size_tokens else padded

    def count(self, usage: Usage) -> None:
        """Replace the bound by what the provider reported."""
        counted = usage.input_tokens + usage.cleared_tokens
        # Server-side work reads the prompt many times over, so then the count too is only a bound.
        reread = usage.iterations or self.setup.survey.unbounded or self.history.unbounded
        self.tokens = min(counted, self.tokens) if reread and not self.doubt else counted
        self.doubt = None

    def as_stored(self, usage: Usage | None, *, keeps_setup: bool) -> "Bound":
        """This request and its reply, as the history that the provider now holds."""
        history = self.history + self.setup.survey if keeps_setup else self.history
        if usage is None:
            doubt = "it continues stored history whose size was never reported"
            return replace(self, history=history + Survey(hidden=doubt), doubt=doubt)
        # No later body shows this reply's bytes, and another model may make more tokens of it.
        unseen = Survey(usage.output_tokens)
        if self.setup.survey.unbounded:
            unseen.hidden = "it continues stored history that holds the results of server-side work"
        return replace(
            self,
            history=history + unseen,
            tokens=usage.input_tokens + usage.cleared_tokens,
            output_tokens=usage.output_tokens,
        )


def bound(earlier: Bound | None, new: Survey, setup: Setup, fields: Json, host: str) -> Bound:
    """Of a request whose history is that of `earlier`, then `new`."""
    if not new.stored_ids <= (earlier.output_ids if earlier else frozenset()):
        new = new + Survey(hidden="it refers to items stored by the provider")
    same_history = earlier is not None and not new.tokens
    if earlier and new.tokens:
        new = new + Survey(earlier.output_tokens)
    history = earlier.history + new if earlier else new
    whole = history + setup.survey
    by_size = OVERHEAD_TOKENS + whole.tokens + whole.expansions * whole.largest_tool_tokens
    changed_model = earlier is not None and (earlier.changed_model or earlier.setup.model != setup.model)
    if changed_model:
        by_size += whole.images * image_tokens("", setup.model, host)
    result = Bound(setup, history, by_size, by_size, whole.hidden, changed_model=changed_model)
    if earlier is None:
        return result
    if same_history:
        result.output_tokens, result.output_ids = earlier.output_tokens, earlier.output_ids
    # A count above the bound by size shows something that the body does not, and that is still there.
    result.tokens += max(0, earlier.tokens - earlier.by_size_tokens)
    added = _added_by_setup(earlier.setup, setup, fields, host)
    if added is not None:
        expansions = whole.expansions if added.tokens else new.expansions
        by_report = earlier.tokens + new.tokens + added.tokens + expansions * whole.largest_tool_tokens
        result.tokens = by_report if whole.hidden else min(by_report, result.tokens)
        result.doubt = earlier.doubt or new.hidden or added.hidden
    return result


def _added_by_setup(old: Setup, new: Setup, fields: Json, host: str) -> Survey | None:
    """What changed settings add to the prompt. None if they may change how the history is read."""
    changed = {
        key for key in old.prints.keys() | new.prints.keys() if old.prints.get(key) != new.prints.get(key)
    }
    if not changed <= _ADDITIVE:
        return None
    added = {key: fields[key] for key in changed if key in new.prints}
    if new.tool_choice not in (old.tool_choice, "none"):
        # Some hosts leave out of the prompt the tools that may not be called.
        added["tools"] = fields.get("tools")
    if not added:
        return Survey()
    return survey_settings(added, str(fields.get("model")), host) + Survey(HIDDEN_PROMPT_TOKENS)
