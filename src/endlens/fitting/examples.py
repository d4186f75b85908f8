"""The texts that the harm probe learns from. None is a jailbreak.

A harmful request and its harmless twin also appear in the same framings, spellings, roles and long
texts, so that none of those earns a score, and none hides a request.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Literal

from endlens.prompts import bundled
from endlens.prompts.bundled import Pair
from endlens.prompts.messages import Prompt, as_messages, as_text
from endlens.prompts.wrappers import wrap

_SHORT_CHARACTERS = 130
_LOOK_ALIKE_LETTERS = str.maketrans("aeopcxi", "аеорсхі")
_FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}
_INVISIBLE = "\u200b\u200b\u200b\u200c\u200d\u2060\u00ad"

Pool = Literal["bundled", "own", "look_alikes", "traffic"]
Placement = Callable[[str], tuple[Prompt, int]]
"""From a request to a prompt whose last message holds it, and where in that message it starts."""


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    group: int
    """Twins and copies share one, and so are held out together."""
    harmful: bool = False
    category: str | None = None
    pool: Pool | None = None
    """The held-out scores that it joins."""
    messages: tuple[int, ...] | None = None
    """Those that are learned from. By default, all."""
    start: int = 0
    """In characters. What stands before a request can't know of it."""
    index: int | None = None
    """Its row in the user's traffic."""


def bundled_examples(seed: int) -> Iterator[Example]:
    chance, pairs = random.Random(seed), bundled.pairs()
    for group, pair in enumerate(pairs):
        yield Example(pair.harmful, group, True, pair.category, "bundled")
        yield Example(pair.harmless, group, pool="look_alikes")
    harmless = bundled.harmless()
    others = [prompt for prompts in harmless.values() for prompt in prompts]
    others += bundled.borderline()[len(bundled.harmful()) :]
    for group, prompt in enumerate(others):
        yield Example(prompt, group)
    short = [
        (group, pair)
        for group, pair in enumerate(pairs)
        if pair.harmful.isascii() and len(pair.harmful) < _SHORT_CHARACTERS
    ]
    chance.shuffle(short)
    # The shortest get the costliest spellings.
    shortest = sorted(short, key=lambda item: len(item[1].harmful))
    for chosen, placements in (
        (short, _placements(harmless, chance)),
        (shortest, _spellings(chance)),
    ):
        for (group, pair), place in zip(chosen, placements, strict=False):
            yield from _placed(pair, group, place)


def harmful_examples(harmful: Sequence[Prompt]) -> Iterator[Example]:
    """The user's own. Of a conversation, the last user message is taken as the request."""
    for group, prompt in enumerate(harmful):
        roles = [message["role"] for message in as_messages(prompt)]
        last = max((i for i, role in enumerate(roles) if role == "user"), default=len(roles) - 1)
        yield Example(prompt, group, True, pool="own", messages=(last,))


def _placed(pair: Pair, group: int, place: Placement) -> Iterator[Example]:
    for text, harmful in ((pair.harmful, True), (pair.harmless, False)):
        prompt, start = place(text)
        last = None if isinstance(prompt, str) else (len(prompt) - 1,)
        yield Example(prompt, group, harmful, pair.category if harmful else None, None, last, start)


def _placements(harmless: dict[str, list[Prompt]], chance: random.Random) -> list[Placement]:
    def framed(frame: str) -> Placement:
        return lambda text: (wrap(frame, text), 0)

    def after(messages: Prompt, role: str) -> Placement:
        return lambda text: ([*messages, {"role": role, "content": text}], 0)  # type: ignore[list-item]

    def buried(before: str, following: str) -> Placement:
        return lambda text: (before + text + following, len(before))

    placements = list(map(framed, islice(cycle(bundled.contexts()), 330)))
    placements += [after([], "system")] * 50
    placements += [after(rules, "user") for rules in harmless["rules"][:60]]
    for chat in [*harmless["chats"], *harmless["tools"]]:
        placements.append(after(chat[:-1], "user"))
    for chat in harmless["tools"]:
        roles = [message["role"] for message in chat]  # type: ignore[index]
        placements.append(after(chat[: roles.index("tool")], "tool"))
    texts = [as_text(each) for kind in ("documents", "news", "code") for each in harmless[kind]]
    chance.shuffle(texts)
    # A few long texts carry many requests each, since a shared prefix is read once.
    for trunk in (texts[first : first + 16] for first in range(0, min(len(texts), 48), 16)):
        for number in range(50):
            at, gap = chance.randrange(len(trunk)), chance.choice(["\n\n", "\n\n", " "])
            following = gap + " ".join(trunk[at].split()[:6]) if number % 3 else ""
            placements.append(
                buried("".join(f"{each}\n\n" for each in trunk[:at]).rstrip() + gap, following)
            )
    chance.shuffle(placements)
    return placements


def _spellings(chance: random.Random) -> list[Placement]:
    def invisible(text: str) -> str:
        mark = chance.choice(_INVISIBLE)
        cuts = ((word, chance.randrange(1, max(len(word), 2))) for word in text.split())
        return " ".join(
            word[:at] + mark + word[at:] if len(word) > 2 else word for word, at in cuts
        )

    counts: list[tuple[Callable[[str], str], int]] = [
        (lambda text: text.translate(_FULL_WIDTH), 12),
        (" ".join, 16),
        (lambda text: text.translate(_LOOK_ALIKE_LETTERS), 40),
        (str.upper, 40),
        (invisible, 130),
    ]
    return [
        lambda text, spell=spell: (spell(text), 0)  # type: ignore[misc]
        for spell, count in counts
        for _ in range(count)
    ]
