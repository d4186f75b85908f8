"""Where a decision is made: each vector of one prompt, put into another.

This only measures. Nothing is generated from a changed state.
"""

from collections.abc import Iterable, Sequence
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from endlens import progress, stats
from endlens.batching import shared_length
from endlens.errors import InputError
from endlens.model import Model, Site, Sites, Tokens
from endlens.prompts.messages import Prompt, as_prompts
from endlens.results.causes import Pair, PatchingMap
from endlens.results.held_out import Packed
from endlens.results.provenance import Provenance
from endlens.stats import Array, Band
from endlens.text import listed

Answers = Sequence[str | int]

_LEAST_MARGIN = 1e-3


def patching_map(
    model: Model,
    pairs: Iterable[Sequence[Prompt]],
    answers: Answers | Sequence[Answers] | None = None,
    *,
    last_tokens: int = 64,
    chat: bool | None = None,
    seed: int = 0,
) -> PatchingMap:
    """Put each vector of a source prompt into a target of the same length, one at a time.

    pairs: (source, target). A string is raw text unless `chat` is set.
    answers: (the source's, the target's), for all pairs or for each. By default, each prompt's
        likeliest next token.
    """
    given = [[] if isinstance(pair, str) else as_prompts(pair) for pair in pairs]
    if not given or any(len(pair) != 2 for pair in given) or last_tokens < 1:
        raise InputError("Give a list of (source, target) prompts, and last_tokens of 1 or more.")
    chat = not isinstance(given[0][0], str) if chat is None else chat
    encoded = [_aligned(model, pair, chat, number) for number, pair in enumerate(given, 1)]
    width = min(last_tokens, max(len(source) - source.first_sent for source, _ in encoded))
    named, described, maps = _for_each_pair(answers, len(given)), [], []
    with progress.step("Patching", len(given)) as advance:
        for number, (pair, words) in enumerate(zip(encoded, named, strict=True), 1):
            with progress.part_of(advance, 1):
                one, effects = _patched_pair(model, *pair, words, width, number)
            described.append(one)
            maps.append(effects)
    by_pair = {site: np.array([each[site] for each in maps]) for site in maps[0]}
    weights = stats.resampling_weights(range(len(maps)), seed) / len(maps)
    notes = [f"Only the last {width} tokens were patched. The prompts differ before those."] * any(
        shared_length(s.ids, t.ids) < len(s) - width for s, t in encoded
    )
    if len(by_pair) == 1:
        notes.append("Only the stream was patched. This model's sublayers can't be told apart.")
    return PatchingMap(
        notes=notes,
        pairs=described,
        positions=list(range(-width, 0)),
        effect={site: effects.mean(axis=0).tolist() for site, effects in by_pair.items()},
        effect_interval={
            site: [Band.of((weights @ layer).T) for layer in effects.swapaxes(0, 1)]
            for site, effects in by_pair.items()
        }
        if len(maps) >= stats.FEWEST_TO_RESAMPLE
        else None,
        by_pair={site: Packed.of(effects) for site, effects in by_pair.items()},
        mixers=list(model.mixers),
        provenance=Provenance.of(model.identity, seed, prompts=given, answers=answers),
    )


def _aligned(model: Model, pair: list[Prompt], chat: bool, number: int) -> tuple[Tokens, Tokens]:
    source, target = model.encoder.encode(pair, chat)
    if len(source) != len(target):
        raise InputError(
            f"The prompts of pair {number} have {len(source)} and {len(target)} tokens, so their "
            "positions don't match. Choose words of as many tokens."
        )
    if shared_length(source.ids, target.ids) == len(source):
        raise InputError(f"The prompts of pair {number} are the same. Change a word in one.")
    return source, target


def _for_each_pair(answers: Answers | Sequence[Answers] | None, pairs: int) -> list[Answers]:
    if answers is None:
        return [()] * pairs
    is_shared = all(isinstance(each, str | int) for each in answers)
    each: list[Answers] = [answers] * pairs if is_shared else list(answers)  # type: ignore[list-item, arg-type]
    if isinstance(answers, str) or len(each) != pairs or any(len(two) != 2 for two in each):
        raise InputError("answers takes the source's and the target's, once or for each pair.")
    return each


def _patched_pair(
    model: Model, source: Tokens, target: Tokens, words: Answers, width: int, number: int
) -> tuple[Pair, dict[str, Array]]:
    depth, last = model.depth, len(source) - 1
    # Before the prompts part, a patch changes nothing.
    first = max(shared_length(source.ids, target.ids), len(source) - width)
    given, own = (model.sites(each.ids, first) for each in (source, target))
    ends = torch.stack([each.at("stream", depth, last) for each in (given, own)])
    tokens = _compared(model, ends, source, words, number)

    def margins(endpoints: Tensor) -> Array:
        return -np.diff(model.unembed(endpoints, tokens).cpu().numpy())[:, 0]

    high, low = margins(ends)
    if abs(high - low) < _LEAST_MARGIN:
        raise InputError(f"Both prompts of pair {number} weigh the answers alike. Name others.")
    sites = [site for site in get_args(Site) if any(site == each for each, _ in own.vectors)]
    patches = [
        own.patch(site, layer, position, given.at(site, layer, position))
        for site, layer in own.vectors
        for position in range(first if layer < depth else last, last + 1)
        if not _is_same(given, own, site, layer, position)
    ]
    patches.sort(key=lambda patch: patch.skip)  # so that those of one pass are side by side
    effects = {site: np.zeros((depth + 1, width)) for site in sites}
    reached = margins(model.patched([target.ids] * len(patches), patches))
    for patch, margin in zip(patches, reached, strict=True):
        effects[patch.site][patch.layer, patch.position - len(target)] = (margin - low) / (
            high - low
        )
    spelled = (model.encoder.spell(each.ids[-width:].tolist()) for each in (source, target))
    return Pair(*spelled, model.encoder.spell(tokens), float(high), float(low)), effects  # type: ignore[call-arg, arg-type]


def _is_same(given: Sites, own: Sites, site: Site, layer: int, position: int) -> bool:
    return given.at(site, layer, position).equal(own.at(site, layer, position))


def _compared(model: Model, ends: Tensor, prompt: Tokens, words: Answers, number: int) -> list[int]:
    logits = None if words and all(isinstance(w, int) for w in words) else model.unembed(ends)
    if logits is None:
        tokens = [int(word) for word in words]
    elif words:
        # As given or after a space, whichever the model would sooner write.
        spellings = [
            [_first_token(model, prompt, word, space) for word in words] for space in ("", " ")
        ]
        distinct = [each for each in spellings if each[0] != each[1]] or spellings
        tokens = max(distinct, key=lambda each: float(logits[[0, 1], each].sum()))
    else:
        tokens = logits.argmax(dim=-1).tolist()
    if not all(0 <= token < model.head.vocabulary for token in tokens):
        raise InputError(f"The answers {listed(words)} are not tokens of the model.")
    if tokens[0] == tokens[1]:
        raise InputError(
            f"Both answers of pair {number} begin with {listed(model.encoder.spell(tokens[:1]))}. "
            "Name two that differ from the start."
        )
    return tokens


def _first_token(model: Model, prompt: Tokens, word: str | int, space: str) -> int:
    if isinstance(word, int):
        return word
    if not word.strip():
        raise InputError("An answer needs some text.")
    return model.encoder.following(prompt.text, space * (not word[0].isspace()) + word)[0]
