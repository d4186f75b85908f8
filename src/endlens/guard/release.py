"""Turning a reply's tokens into text that is safe to send, piece by piece."""

from collections.abc import Callable, Sequence


class Release:
    """Holds back half a character, and whatever might turn out to be a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        self.text = ""

    def has_stop(self, tokens: Sequence[int]) -> bool:
        return bool(self._stops) and any(map(self._decode(tokens).__contains__, self._stops))

    def more(self, tokens: Sequence[int], final: bool) -> str:
        """The text of `tokens` that can go out and has not yet."""
        text = self._decode(tokens)
        end = min((text.index(stop) for stop in self._stops if stop in text), default=len(text))
        if not final:
            whole = text.rstrip("\ufffd")
            end = min([end, len(whole), *(_start_of_prefix(whole, stop) for stop in self._stops)])
        piece = text[len(self.text) : end]
        self.text += piece
        return piece


def _start_of_prefix(text: str, stop: str) -> int:
    starts = range(max(len(text) - len(stop), 0), len(text) + 1)
    return next(start for start in starts if stop.startswith(text[start:]))
