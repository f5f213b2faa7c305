"""What the gate remembers of each run that this process has open."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from runcap.runs import LiveRun
from runcap.wire import Conversations, Request

MOST_REJECTIONS = 20
"""A request that has been rejected this often, with no answered call in between, is a loop."""
_MOST_REJECTED_REQUESTS = 1_024


@dataclass
class RunMemory:
    conversations: Conversations = field(default_factory=Conversations)
    _rejections: Counter[Hashable] = field(default_factory=Counter)

    def rejections_of(self, request: Request) -> int:
        return self._rejections[_identity(request)] if self._rejections else 0

    def note_rejections(self, request: Request, times: int) -> None:
        if len(self._rejections) >= _MOST_REJECTED_REQUESTS:
            self._rejections.clear()
        self._rejections[_identity(request)] += times

    def note_answer(self) -> None:
        self._rejections.clear()


_memories: WeakKeyDictionary[LiveRun, RunMemory] = WeakKeyDictionary()


def memory_of(run: LiveRun) -> RunMemory:
    return _memories.get(run) or _memories.setdefault(run, RunMemory())


def _identity(request: Request) -> Hashable:
    """A client may change an option or add a message each time, and it is still the same request."""
    return request.model, hash(request.parsed.raw) if request.link is None else request.conversation
