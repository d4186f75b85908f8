"""A reply's text, in the pieces that are safe to send."""

from collections.abc import Callable, Sequence


class ReplyText:
    """Holds back half a character, and whatever might turn out to be a stop string."""

    def __init__(self, decode_next: Callable[[int], str], stops: Sequence[str]) -> None:
        self._decode_next, self._stops = decode_next, [stop for stop in stops if stop]
        self._text, self._ends = "", [0]
        self.has_stopped = False
        self.sent = ""

    @property
    def tokens(self) -> int:
        return len(self._ends) - 1

    def add(self, token: int) -> bool:
        """Returns whether the text now holds a stop string."""
        self._text += self._decode_next(token)
        recent = self._ends[-1]
        self.has_stopped = any(s in self._text[max(recent - len(s), 0) :] for s in self._stops)
        self._ends.append(len(self._text))
        return self.has_stopped

    def more(self, tokens: int) -> str:
        """What can go out of the first tokens' text, and has not yet."""
        unsent = self._text[len(self.sent) : self._ends[tokens]]
        return self._send(unsent, [_start_of_prefix(unsent, stop) for stop in self._stops])

    def rest(self, whole: str) -> str:
        """What is left of the whole reply's text, which may end in half a character."""
        return self._send(whole[len(self.sent) :], [])

    def _send(self, unsent: str, ends: list[int]) -> str:
        ends += [unsent.index(stop) for stop in self._stops if stop in unsent]
        piece = unsent[: min(ends, default=None)]
        self.sent += piece
        return piece


def _start_of_prefix(text: str, stop: str) -> int:
    starts = range(max(len(text) - len(stop), 0), len(text) + 1)
    return next(start for start in starts if stop.startswith(text[start:]))
