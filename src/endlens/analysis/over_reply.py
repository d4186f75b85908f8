"""At which token of its reply a model knows its answer, beside what the text says by then."""

from collections.abc import Sequence

import numpy as np

from endlens import progress, stats
from endlens.analysis import grounds, readers
from endlens.analysis.classes import Split
from endlens.analysis.positions import Replies, positions_of
from endlens.analysis.probes import scores_and_errors
from endlens.analysis.readout import log_odds
from endlens.analysis.text_reader import text_scores
from endlens.prompts.final_answers import AnswerReader
from endlens.prompts.messages import as_text
from endlens.results.reply import OverReply
from endlens.stats import Array, Band, Estimate


def over_reply(
    replies: Replies,
    split: Split,
    answer_readers: Sequence[AnswerReader],
    answer_of_class: Sequence[int],
    seed: int,
) -> OverReply:
    """With no answers, the last two are empty. The folds are the same at every position."""
    tokens = replies.tokens_before(split.rows, replies.origin)
    kept = _telling(tokens)
    tokens, groups = tokens[kept], int(split.groups.max()) + 1
    rows, weights = replies.rows(split.rows, tokens), stats.resampling_weights(split.groups, seed)

    def auc(scores: Array, taught: bool = True) -> Array:
        """[position, draw] from [position, contrast, row]"""
        aucs = stats.held_out_auc(scores.swapaxes(0, 1), split.members, split.fold, weights, taught)
        return np.asarray(aucs.mean(axis=0))

    scores, at_chosen_layers = _probed(replies, rows, split)
    by_layer = np.array(list(map(auc, scores)))
    layer = int(by_layer[..., 0].mean(axis=1).argmax())
    states = replies.trace.at(layer)
    chance = np.array([readers.by_chance(states[each], split, seed) for each in rows])
    by_text = np.array(list(map(auc, _read_as_text(replies, rows, split, answer_readers))))
    curves = {
        "probe": auc(at_chosen_layers),
        "text": by_text[by_text[..., 0].argmax(axis=0), np.arange(len(rows))],
    }
    if answer_of_class:
        logits = np.log(replies.chances[rows][..., answer_of_class].clip(1e-30)).swapaxes(1, 2)
        curves["forced"] = auc(np.array(list(map(log_odds, logits))), taught=False)

    band = Band.of_one_more(chance)
    crossings = grounds.Crossings(max(band.high), never=len(rows))
    firsts = {name: crossings.draws(curve) for name, curve in curves.items()}
    # By draw: never is the end of the reply.
    mean_tokens = np.vstack([tokens, tokens[-1]]) @ weights.T / weights.sum(axis=1)
    reached = {name: mean_tokens[first, np.arange(len(first))] for name, first in firsts.items()}
    positions = [positions_of(replies.origin, replies.limit)[each] for each in kept]
    first_position = {name: [*positions, None][first[0]] for name, first in firsts.items()}

    def lead(name: str) -> Estimate | None:
        if first_position.get(name) is None or first_position["text"] is None:
            return None
        return Estimate.of(reached["text"] - reached[name])

    return OverReply(
        notes=grounds.too_few(curves["probe"][-1, 0], crossings.chance)
        + _given_away(Estimate.of(curves["text"][0]))
        + split.notes,
        lead=lead("probe"),
        forced_lead=lead("forced"),
        first_position=first_position,
        mean_difference={
            name: stats.mean_difference(curve, curves["text"])
            for name, curve in curves.items()
            if name != "text"
        },
        origin=replies.origin,
        limit=replies.limit,
        temperature=replies.temperature,
        positions=positions,
        tokens=tokens.mean(axis=1).tolist(),
        running=(tokens < tokens[-1]).sum(axis=1).tolist(),
        auc=by_layer[..., 0].T.tolist(),
        auc_interval=[Band.of_aucs(each, groups) for each in by_layer.swapaxes(0, 1)],
        layer=layer,
        readers={name: curve[:, 0].tolist() for name, curve in curves.items()}
        | {"shuffled": np.nanmean(chance, axis=1).tolist()},
        reader_interval={name: Band.of_aucs(curve, groups) for name, curve in curves.items()}
        | {"shuffled": band},
        counts={"used": len(split.rows)},
    )


def _telling(tokens: Array) -> list[int]:
    """The positions, less those at which every reply is yet to start, or long over."""
    first = max(int((tokens == 0).all(axis=1).sum()) - 1, 0)
    last = int((tokens != tokens[-1]).any(axis=1).sum())
    return list(range(first, max(first, last) + 1))


def _probed(replies: Replies, rows: Array, split: Split) -> tuple[Array, Array]:
    """[layer, position, contrast, row], and the same with each fold at a layer of its own.

    The best of many layers would lean high, so the training folds alone choose it.
    """
    trace, scores, errors = replies.trace, [], []
    with progress.step("Probing the replies", len(trace.layers)) as advance:
        for layer in trace.layers:
            states = trace.at(layer)
            found = [scores_and_errors(states[at], split.members, split.fold) for at in rows]
            scores.append([each for each, _ in found])
            errors.append(np.array([each for _, each in found]).sum(axis=0))
            advance(1)
    by_layer: Array = np.array(scores)
    chosen = np.array(errors).argmin(axis=0)[split.fold]
    return by_layer, np.take_along_axis(by_layer, chosen[None, None, None], axis=0)[0]


def _read_as_text(
    replies: Replies, rows: Array, split: Split, answer_readers: Sequence[AnswerReader]
) -> Array:
    """[reader, position, contrast, row]"""
    prompts = [as_text(replies.trace.prompts[prompt]) for prompt in split.rows]
    own, scores = [answer_readers[prompt] for prompt in split.rows if answer_readers], []
    with progress.step("Reading the text", len(rows)) as advance:
        for at in rows:
            scores.append(text_scores(prompts, list(map(replies.text, split.rows, at)), own, split))
            advance(1)
    return np.array(scores).swapaxes(0, 1)


def _given_away(first_auc: Estimate) -> list[str]:
    if first_auc.value < grounds.GIVEN_AWAY or first_auc.low <= 0.5:
        return []
    return [
        f"The prompt's words give the answer away. Before the reply, a reader of the text has an "
        f"AUC of {first_auc:.2f}, so the probe may be reading the prompt. Balance the "
        "prompts, or group them."
    ]
