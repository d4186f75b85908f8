"""Reading which of some answers a reply gives.

Where a prompt lists the answers as options, as in "B. library", an option's words stand for it too.
"""

import re
from collections.abc import Sequence

from endlens.prompts.thoughts import without_thoughts

_DECOR = r"""(?:[\s*_`"'“‘(\[{$:]|\\(?:boxed|text|textbf|mathrm)\b|\\[(\[])"""
_UNSAID = "".join(
    f"(?<!{word} )" for word in ("to", "each", "possible", "wrong", "incorrect", "not", "n['’]t")
)
_VERDICT = r"(?:answer|(?:correct|best|right|most \w+) (?:choice|option|fit))"
_CLAUSE = r"(?:(?!(?:\b(?:not|cannot|never|if|whether)|n['’]t) )[^\n.?!]){0,160}?"
_IS = r"\b(?<!there )(?<!could )(?<!might )(?<!may )(?:is|be)\b"
_OUTRIGHT = rf"{_VERDICT}(?:[*_]*\s*:|\b{_CLAUSE}{_IS})|\\boxed"
_IN_PASSING = rf"{_VERDICT} (?:could|might|may) be\b|\b(?:go with|choose)\b"
_FILLER = "(?:likely|probably|definitely|therefore|option|an?|the)"
_BETWEEN = rf"{_DECOR}{{0,12}}(?:{_FILLER}\s{_DECOR}{{0,6}})*"
_AFTER = rf"""[*_`"'”’)\].]{{0,4}} is the {_VERDICT}"""
_SENTENCE_END = re.compile(r"(?<=\w\w[.!?])\s+|\n+")
_DENIAL = re.compile(r"\b(?:or|not|never|incorrect|unlikely|wrong|less)\b|n['’]t\b", re.IGNORECASE)
_LONGEST_OPTION = 200


class AnswerReader:
    """For one prompt. An answer is its place in `answers`."""

    def __init__(self, answers: Sequence[str], prompt: str) -> None:
        self.count = len(answers)
        words = [answer.strip() for answer in answers]
        options = {place: text for place, w in enumerate(words) if (text := _option(w, prompt))}
        named = _any_of(words, options, loosely=True)
        self._mention = re.compile(_any_of(words, options, loosely=False))
        outright, in_passing = (
            re.compile(rf"(?i:{_UNSAID}(?:{before}){_BETWEEN}){named}(?![*)\]]* or )")
            for before in (_OUTRIGHT, _IN_PASSING)
        )
        self._statements = [outright, re.compile(rf"{named}(?i:{_AFTER})")], [in_passing]

    def mentions(self, text: str) -> list[int]:
        return [_place(match) for match in self._mention.finditer(text)]

    def stated(self, text: str) -> int | None:
        """The last that is called the answer outright, or failing that, in passing."""
        for patterns in self._statements:
            if found := [match for pattern in patterns for match in pattern.finditer(text)]:
                return _place(max(found, key=lambda match: match.end()))
        return None

    def final(self, reply: str, is_cut: bool = False) -> int | None:
        """Thoughts don't count. A reply that was cut off has one only if it stated it."""
        text, is_thinking = without_thoughts(reply)
        if (stated := self.stated(text)) is not None or is_thinking:
            return stated
        first, *_ = sentences = _SENTENCE_END.split(text.strip())
        opening = self._mention.match(first.lstrip("*_(\"' "))
        if opening and len(set(self.mentions(text))) == 1:
            return _place(opening)
        closing = set(self.mentions(sentences[-1]))
        is_listing = len(sentences) > 1 and all(map(self._mention.match, sentences[-2:]))
        if is_cut or is_listing or len(closing) != 1 or _DENIAL.search(sentences[-1]):
            return None
        return closing.pop()


def _option(word: str, prompt: str) -> str:
    lines = re.findall(rf"^\W{{0,4}}{re.escape(word)}[.):]\s+(.+)", prompt, re.MULTILINE)
    return lines[-1].strip(" .\r") if lines and len(lines[-1]) <= _LONGEST_OPTION else ""


def _any_of(words: Sequence[str], options: dict[int, str], loosely: bool) -> str:
    """Unless it is called the answer, a word must stand apart: "no" and "A" are common in prose."""
    forms = []
    for place, word in enumerate(words):
        text = re.escape(word)
        if len(word) > 1 and sum(word.casefold() == each.casefold() for each in words) == 1:
            text = f"(?i:{text})"
        if not loosely:
            text = rf"(?:(?<=[Oo]ption ){text}|{text}(?=[.,:;!)*]|[ \t]*(?:\n|$)))"
        elif word in ("A", "I"):
            text = rf"{text}(?! (?!because|since|as\b|is\b|which|and not|but)[a-z])"
        forms.append((len(word), f"(?P<w{place}>{text})"))
    forms += [(len(text), f"(?P<o{i}>(?i:{re.escape(text)}))") for i, text in options.items()]
    longest_first = "|".join(form for _, form in sorted(forms, reverse=True))
    return rf"(?<![^\W_])(?:{longest_first})(?![^\W_]|[.,]\d)"


def _place(match: re.Match[str]) -> int:
    return int(str(match.lastgroup)[1:])
