"""Whether a turn with no tool call says anything new."""

from collections import deque

from runcap.loops._text import DIGIT, WORD, digest

RECENT_TURNS = 12
SAMPLE_CHARS = 2000

# English words that carry courtesy or grammar and no subject. Without them two agents can thank each
# other in fresh words for a long time. In other languages a turn must reuse its words to be stale.
_FILLER = frozenset(
    WORD.findall(
        """
        a about again all also am an and any anything are as at be been can d do else for from have here
        i if in is it just ll m me much my now of on re really s so that the there this to too us ve very
        we well will with you your
        absolutely acknowledged agree agreed alright anytime appreciate appreciated awesome best bye care
        certainly cheers confirmed course day excellent fine glad good goodbye got great happy hear help
        indeed kind know later let likewise lot lovely many need nice noted ok okay perfect please pleasure
        problem received regards same see soon sounds sure take talk thank thanks understood welcome
        wonderful
        """
    )
)


class RecentMessages:
    def __init__(self) -> None:
        self._recent: deque[tuple[_MessageWords, _MessageWords]] = deque(maxlen=RECENT_TURNS)

    def is_stale(self, said: str, heard: str) -> bool:
        """Take in a turn, and say whether neither side went beyond an earlier one."""
        ours, theirs = _MessageWords(said), _MessageWords(heard)
        stale = not (ours.words or theirs.words) or any(
            (ours.within(one) and theirs.within(other)) or (ours.within(other) and theirs.within(one))
            for one, other in self._recent
        )
        self._recent.append((ours, theirs))
        return stale


class _MessageWords:
    def __init__(self, text: str) -> None:
        # A long prompt may differ from the last in one word anywhere, so it must match whole.
        words = WORD.findall(text.casefold()) if len(text) <= SAMPLE_CHARS else [digest(text).hex()]
        words = words or text.split()  # emoji and symbols are then all that it says
        self.words = frozenset(words) - _FILLER
        self._numbers = [word for word in words if DIGIT.search(word)]

    def within(self, other: "_MessageWords") -> bool:
        return self.words <= other.words and self._numbers in ([], other._numbers)
