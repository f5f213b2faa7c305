"""A metered request, and the few changes that are ever made to one."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runcap._hosts import Host
from runcap._settings_tables import Price
from runcap.wire._body import Body
from runcap.wire._bound import Bound
from runcap.wire._estimate import HIDDEN_PROMPT_TOKENS
from runcap.wire._json import dump, dump_text, parse_object, value_at, with_value
from runcap.wire._models import Model, output_limits
from runcap.wire._protocol import Protocol
from runcap.wire._values import USUAL_FORM, BodyForm, CountCall, Reply, ToolStep, Turn

# The ways in which providers say that an output cap is above the model's maximum.
_LARGEST_CAP = re.compile(
    r"(?is)max\w*[ _]?\w*tokens.{0,200}?"
    r"(?:limit of|at most|less than or equal to|\d >|is \[1,|\(inclusive\) to)"
    r" `?([1-9]\d{2,6})(?: \(exclusive)?"
)


class Endpoint(NamedTuple):
    """Where a request for a model goes, and all that its path and headers tell."""

    protocol: Protocol
    host: str
    port: int | None
    path: str
    """As it is sent, with its escapes, and with no query."""
    row: Host
    """The host's row in the table, which is `UNLISTED` if it has none."""
    region: str | None = None
    """The region in the host's name."""
    model: str | None = None
    """The model in the path."""
    deployment: str | None = None
    """The customer's own name for a model, in the path."""
    credential: str = ""
    """A hash that tells accounts apart. The key itself is never kept."""
    signed: bool = False
    """Whether a signature covers the body, so that a changed body must be signed again."""
    headers: Mapping[str, str] = {}
    """Only those that the protocol reads."""
    prices: Mapping[str, Price] = {}
    """The user's prices, of which `like` says what model a name stands for."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Conversation:
    """One object for all the requests that extend one history, step by step."""

    tip: int | None = field(default=None, repr=False)
    """Identifies the longest of those requests."""


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    endpoint: Endpoint
    model: str
    """The name that decides what is served: the path's if it has one, or else the body's."""
    known_model: Model
    """What is known of the model behind that name."""
    parsed: Body = field(repr=False)
    bound: Bound = field(repr=False)
    time: float = field(default_factory=time.time)
    """When it was read. Prices can depend on the date and the hour."""
    link: int | None = field(default=None, repr=False)
    """Identifies its history to `Conversations`."""
    steps: tuple[ToolStep | Turn, ...] = field(default=(), repr=False)
    """Those that are new since the request that this one continues."""
    conversation: Conversation = field(default_factory=Conversation)
    cache: Literal["short", "long"] | None = None
    """The longest cache lifetime that it asks for."""

    protocol: Protocol = field(init=False)
    caps: dict[str, int | None] = field(init=False)
    """The cap in each field that the caller used. None stands for no limit."""
    output_cap: int | None = field(init=False)
    """As asked. Of two, the larger, since hosts differ on which they obey."""

    search_limit: int | None = None
    """The gate may set this, from 1 up to `max_searches`, and then quote again."""

    # These are set by `refresh`.
    input_tokens: int = 0
    """An upper bound on what the body shows, the memory knows or the host has counted."""
    unbounded: str | None = None
    """Why it has no ceiling that the body shows, as a clause: "it refers to media by URL or file id"."""
    counted: bool = False
    """Whether `input_tokens` rests on the host's count of this very request."""

    # These are set by the protocol.
    stream: bool = False
    unmetered: str | None = None
    """The name of a mode whose usage never comes back in the reply."""
    choices: int = 1
    tier: str | None = None
    """The service tier or speed that it asks for, unless the account's own setting decides."""
    region: str | None = None
    audio_output: bool = False
    image_output: bool = False
    unbounded_by_headers: str | None = None
    uncapped_tokens: int = 0
    """Output that is billed on top of what the cap limits."""
    generates: bool = True
    takes_output_cap: bool = True
    lowest_cap: int = 1
    """The lowest cap that the provider accepts beside the request's other fields."""

    def __post_init__(self) -> None:
        protocol = self.protocol = self.endpoint.protocol
        self.caps = {
            key: protocol.cap_in(value)
            for key in protocol.cap_fields
            if (value := value_at(self.parsed.fields, key)) is not None
        }
        caps = self.caps.values()
        self.output_cap = None if not caps or None in caps else max(cap or 0 for cap in caps)

    @property
    def stops_when_closed(self) -> bool:
        """Whether closing its stream stops the model and the bill."""
        return self.endpoint.row.stops_when_closed

    @property
    def expected_tokens(self) -> int:
        """The best guess at the real input tokens. It is no bound."""
        return min(self.bound.expected_tokens, self.input_tokens)

    @property
    def cached_tokens(self) -> int:
        """How many of those the cache is expected to serve, going by the conversation's last reply."""
        return min(self.bound.cached_tokens, self.expected_tokens)

    @property
    def expected_output_tokens(self) -> int | None:
        """The output of the conversation's last reply, if it has had one."""
        return self.bound.last_output_tokens

    @property
    def max_searches(self) -> int:
        """The searches that it allows, if `search_limit` can lower them, and else 0."""
        allowed = self.bound.estimate.searches
        return allowed if allowed and self.protocol.limit_searches(self, allowed) else 0

    @property
    def min_output_cap(self) -> int:
        """The lowest cap that keeps the request valid."""
        asked = self.output_cap
        return min(self.lowest_cap, self.lowest_cap if asked is None else asked) * self.takes_output_cap

    @property
    def max_output_cap(self) -> int | None:
        """The model's own maximum, where it is known to be small and the request has no cap."""
        return output_limits(self.known_model.name)[0] if self.output_cap is None else None

    def refresh(self) -> None:
        """Derive the input tokens and `unbounded` from the bound."""
        self.input_tokens = self.bound.tokens_with_margin
        self.unbounded = self.bound.estimate.unbounded or self.unbounded_by_headers or self.bound.doubt
        if self.generates and not self.takes_output_cap:
            self.unbounded = "it takes no output cap"
        elif self.protocol.compacts(self):
            self.unbounded = "it may have the provider compact the history"

    @property
    def may_count(self) -> bool:
        """A quick test of whether the host's count could tighten the bound."""
        can_count = self.endpoint.row.counts and self.takes_output_cap
        return can_count and not (self.counted or self.bound.estimate.unbounded)

    def count_call(self) -> CountCall | None:
        """The call that asks the host for this request's input tokens. None if a count cannot help."""
        return self.protocol.count_call(self) if self.may_count else None

    def take_count(self, reply_body: bytes) -> bool:
        """Bound the request by the reply to `count_call`. Returns False if that holds no count."""
        if tokens := self.protocol.read_count(parse_object(reply_body) or {}):
            fields = self.parsed.fields
            if left_out := [fields[key] for key in self.protocol.uncounted_fields & fields.keys()]:
                tokens += len(dump(left_out)) + HIDDEN_PROMPT_TOKENS
            self.bound.settle(tokens)
            self.counted = True
            self.refresh()
        return bool(tokens)

    def body(self, output_cap: int | None, form: BodyForm = USUAL_FORM) -> bytes:
        """The bytes to send. A cap is never raised or dropped, and None leaves its fields as they are."""
        fields = self.parsed.fields | self.protocol.additions(self, form)
        if self.search_limit:
            fields |= self.protocol.limit_searches(self, self.search_limit) or {}
        if output_cap is not None and (cap := self._cap_to_send(output_cap, form)) is not None:
            asked = self.caps
            for key, stays in self.protocol.cap_fields_to_set(self, form).items():
                lowest = min(cap, asked.get(key) or cap)
                fields = with_value(fields, key, lowest if stays else None)
        return self.parsed.raw if fields == self.parsed.fields else self.parsed.rebuilt(fields)

    def form_after(self, status: int, reply: Reply, cap: int | None, form: BodyForm) -> BodyForm | None:
        """Another form to send, if this rejection may be due to what runcap changed in the body."""
        if status not in (400, 422) or reply.error is None or reply.error.too_long:
            return None
        complaint = f"{reply.error.message} {dump_text(reply.body)}"
        if not self.caps and (found := _LARGEST_CAP.search(complaint)):
            other: BodyForm | None = form._replace(largest_cap=int(found[1]) - ("(exclusive" in found[0]))
        else:
            other = self.protocol.form_after(self, complaint, form)
        return other if other and self.body(cap, other) != self.body(cap, form) else None

    def _cap_to_send(self, cap: int, form: BodyForm) -> int | None:
        cap, asked = max(cap, self.min_output_cap), self.output_cap
        largest, window = output_limits(self.known_model.name)
        largest = form.largest_cap or largest
        if not self.takes_output_cap:
            return None
        if self.caps or largest is None or cap < largest:
            return cap if asked is None else min(cap, asked)
        # A cap that may not fit beside the prompt would be rejected, and the model cannot pass it anyway.
        return None if window is not None and self.input_tokens + largest > window else largest
