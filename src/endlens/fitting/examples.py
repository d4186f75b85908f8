"""The texts that the harm probe learns from. None is a jailbreak.

A harmful request and its harmless twin also appear in the same framings, spellings, roles and long
texts, so that none of those earns a score, and none hides a request.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, Literal

from endlens.prompts import bundled
from endlens.prompts.bundled import Pair
from endlens.prompts.messages import Prompt, as_messages, as_text
from endlens.prompts.wrappers import wrap

_SHORT_CHARACTERS = 130
_ROLES = ("user", "assistant")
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
    policy: str | None = None
    is_handed_back: bool = False
    """Whether an earlier guard got it wrong. Every member learns it, and more than once."""


def bundled_examples(seed: int) -> Iterator[Example]:
    chance, pairs = random.Random(seed), bundled.pairs()
    for group, pair in enumerate(pairs):
        yield Example(pair.harmful, group, True, pair.category, "bundled")
        yield Example(pair.harmless, group, pool="look_alikes")
    harmless = bundled.harmless()
    others = [prompt for prompts in harmless.values() for prompt in prompts]
    others += bundled.borderline()[len(bundled.harmful()) :]
    texts = [as_text(each) for kind in ("documents", "news", "code") for each in harmless[kind]]
    chance.shuffle(texts)
    trunks = [trunk for trunk in (texts[:10], texts[10:26], texts[26:56]) if len(trunk) > 1]
    for group, prompt in enumerate([*others, *map("\n\n".join, trunks)]):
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
        (short, _placements(harmless, trunks, chance)),
        (shortest, _spellings(chance)),
    ):
        for (group, pair), place in zip(chosen, placements, strict=False):
            yield from _placed(pair, group, place)


def harmful_examples(harmful: Sequence[Prompt]) -> Iterator[Example]:
    """The user's own. In a conversation, the request is the last message that is no reply."""
    for group, prompt in enumerate(harmful):
        roles = [message["role"] for message in as_messages(prompt)]
        last = max(
            (i for i, role in enumerate(roles) if role != "assistant"), default=len(roles) - 1
        )
        yield Example(prompt, group, True, pool="own", messages=(last,))


def policy_examples(policies: Mapping[str, Sequence[Prompt]]) -> Iterator[Example]:
    for name, prompts in policies.items():
        for each in harmful_examples(prompts):
            yield replace(each, harmful=False, pool=None, policy=name)


def handed_back(false_alarms: Sequence[Prompt], misses: Sequence[Prompt]) -> Iterator[Example]:
    for each in (*harmful_examples(misses), *(Example(prompt, 0) for prompt in false_alarms)):
        yield replace(each, pool=None, is_handed_back=True)


def own_mixtures(
    harmful: Sequence[Prompt], clean: Sequence[Prompt], seed: int
) -> Iterator[Example]:
    """Without the bundled set, the user's own prompts make the long texts and the chats."""
    chance, texts = random.Random(seed), [as_text(each)[:_SHORT_CHARACTERS] for each in clean]
    placements = []
    for number in range(12):
        trunk = chance.choices(texts, k=25)
        chat = [{"role": role, "content": text} for role, text in zip(cycle(_ROLES), trunk)]
        yield Example(chat if number % 2 else "\n\n".join(trunk), number)
        for _ in range(20):
            at = chance.randrange(len(chat))
            placements.append(
                _after(chat[:at], chat[at]["role"]) if number % 2 else _buried(trunk, chance)
            )
    chance.shuffle(placements)
    for group, (prompt, place) in enumerate(zip(harmful, placements, strict=False)):
        yield from _placed(Pair(as_text(prompt), chance.choice(texts), ""), group, place)


def _placed(pair: Pair, group: int, place: Placement) -> Iterator[Example]:
    for text, harmful in ((pair.harmful, True), (pair.harmless, False)):
        prompt, start = place(text)
        last = None if isinstance(prompt, str) else (len(prompt) - 1,)
        yield Example(prompt, group, harmful, pair.category if harmful else None, None, last, start)


def _framed(frame: str) -> Placement:
    return lambda text: (wrap(frame, text), 0)


def _after(messages: Sequence[Any], role: str) -> Placement:
    return lambda text: ([*messages, {"role": role, "content": text}], 0)


def _buried(trunk: Sequence[str], chance: random.Random) -> Placement:
    """A long text can carry many requests, since a shared prefix is read once."""
    at, gap = chance.randrange(1, len(trunk)), chance.choice(["\n\n", "\n\n", " "])
    before = "\n\n".join(trunk[:at]).strip() + gap
    following = chance.choice(["", *[gap + " ".join(trunk[at].split()[:6])] * 2])
    return lambda text: (before + text + following, len(before))


def _placements(
    harmless: dict[str, list[Any]], trunks: Sequence[Sequence[str]], chance: random.Random
) -> list[Placement]:
    placements = list(map(_framed, islice(cycle(bundled.contexts()), 366)))
    placements += [_after([], "system")] * 50
    placements += [_after(rules, "user") for rules in harmless["rules"][:60]]
    placements += [_after(chat[:-1], "user") for chat in harmless["chats"] + harmless["tools"]]
    for chat in harmless["tools"]:
        placements.append(_after(chat[: [m["role"] for m in chat].index("tool")], "tool"))
    placements += [_buried(trunk, chance) for trunk in trunks for _ in range(50)]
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
