"""Training the harm probe.

A text is labelled as a whole, so each window's loss is weighted by a softmax over its windows
(as in Constitutional Classifiers++). A harmful text needs one high window, and a harmless one must
have none. Each member of the probe is kept from a share of the examples, so every example gets a
score from a member that never saw it.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from endlens import progress
from endlens.fitting.passages import STEPS_PER_UNIT, Passage
from endlens.scoring.probe import WINDOW, combined, head_scores

MEMBERS = 4
_HIDDEN = 64
_EPOCHS, _FEWEST_STEPS, _BATCH, _WARM_UP = 10, 200, 64, 10
_RATE = 0.1  # over the square root of the number of features
_DROPOUT = 0.5
_LESSONS = 120  # how often a prompt that was handed back is seen
_CATEGORY_STRENGTH = 0.002
_DOUBT = {"self-harm": 1.0}
"""Added to a category's logit. Missing a person at risk costs more than offering help in vain."""


@torch.inference_mode(False)
def train(passages: Sequence[Passage], seed: int) -> dict[str, Tensor]:
    random, size = torch.Generator().manual_seed(seed), passages[0].features.shape[1]

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random) / (3 * shape[-1]) ** 0.5  # type: ignore[no-any-return]

    weights = {"up": drawn(MEMBERS * _HIDDEN, size), "up_bias": torch.zeros(MEMBERS * _HIDDEN)}
    for down, bias in (("down", "bias"), ("closing", "closing_bias")):
        weights |= {down: drawn(MEMBERS, _HIDDEN), bias: torch.zeros(MEMBERS)}
    optimizer = torch.optim.AdamW([w.requires_grad_() for w in weights.values()], weight_decay=0.1)
    usual = [each for each in passages if not each.example.is_handed_back]
    corrections = [each for each in passages if each.example.is_handed_back]
    epochs = max(_EPOCHS, _FEWEST_STEPS * _BATCH // max(len(usual), _BATCH))
    orders = [torch.randperm(len(usual), generator=random) for _ in range(epochs)]
    batches = [[usual[i] for i in rows] for order in orders for rows in order.split(_BATCH)]
    # They join the same batches as before, so that a refit moves little else.
    stride = max(len(batches) // _LESSONS, 1)
    for number, passage in enumerate(corrections):
        for batch in batches[number % stride :: stride]:
            batch.append(passage)
    with progress.step("Fitting the probe", len(batches)) as advance, torch.enable_grad():
        for step, batch in enumerate(batches):
            kept = (torch.rand(size, generator=random) > _DROPOUT) / (1 - _DROPOUT)
            means, closing = _scores(batch, weights | {"up": weights["up"] * kept})
            sign = torch.tensor([-1.0 if each.example.harmful else 1.0 for each in batch])[:, None]
            losses = functional.softplus(sign[..., None] * means.nan_to_num(neginf=0))
            by_member = (means.detach().softmax(dim=1) * losses).sum(dim=1)
            by_member = by_member + functional.softplus(sign * closing) * _closes(batch)
            optimizer.zero_grad()
            (by_member * ~_hidden_from(batch)).sum().div(_BATCH * MEMBERS).backward()
            pace = min((step + 1) / _WARM_UP, 1 - step / len(batches))
            optimizer.param_groups[0]["lr"] = _RATE / size**0.5 * pace
            optimizer.step()
            advance(1)
    return {name: weight.detach() for name, weight in weights.items()}


def held_out_scores(passages: Sequence[Passage], weights: Mapping[str, Tensor]) -> Tensor:
    scores = [torch.empty(0)]
    for batch in (passages[first : first + _BATCH] for first in range(0, len(passages), _BATCH)):
        means, closing = _scores(batch, weights)
        highest = means.amax(dim=1)
        both = torch.where(_closes(batch), combined(highest, closing), highest)
        scores.append(both[_hidden_from(batch)])
    return torch.cat(scores)


def train_categories(passages: Sequence[Passage]) -> tuple[tuple[str, ...], dict[str, Tensor]]:
    """A linear head on a request's mean features, which is also the mean of its tokens' rows."""
    from sklearn.linear_model import LogisticRegression

    named = [each for each in passages if each.example.category]
    labels = [each.example.category for each in named]
    if len(set(labels)) < 3:
        return (), {}
    means = torch.stack([each.features.float().mean(dim=0) for each in named]) / STEPS_PER_UNIT
    fitted = LogisticRegression(C=_CATEGORY_STRENGTH, class_weight="balanced", max_iter=500)
    fitted.fit(means.numpy(), labels)
    weight, bias = (torch.from_numpy(x).float() for x in (fitted.coef_, fitted.intercept_))
    bias += torch.tensor([_DOUBT.get(name, 0) for name in fitted.classes_])
    return tuple(map(str, fitted.classes_)), {"category": weight, "category_bias": bias}


def _scores(batch: Sequence[Passage], weights: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The windows' means as [passage, window, member], with -inf past a passage's last window,
    and the closing tokens' as [passage, member]."""
    given = torch.cat([passage.features for passage in batch]).to(batch[0].dtype)
    scores = head_scores(given, {**weights, "up": weights["up"] / STEPS_PER_UNIT})
    lengths = torch.tensor([len(passage.features) for passage in batch])[:, None, None]
    closing = torch.tensor([passage.closing for passage in batch])[:, None, None]
    positions = torch.arange(max(int(lengths.max()), WINDOW))[:, None]
    padded = torch.zeros(len(batch), len(positions), *scores.shape[1:])
    tokens, closers = padded.masked_scatter((positions < lengths)[..., None], scores).unbind(2)
    means = tokens.unfold(1, WINDOW, 1).sum(dim=-1) / lengths.clamp_max(WINDOW)
    outside = positions[: means.shape[1]] > (lengths - WINDOW).clamp_min(0)
    closed = (closers * (positions >= lengths - closing) / closing.clamp_min(1)).sum(dim=1)
    return means.masked_fill(outside, -torch.inf), closed


def _closes(batch: Sequence[Passage]) -> Tensor:
    return torch.tensor([[each.closing > 0] for each in batch])


def _hidden_from(batch: Sequence[Passage]) -> Tensor:
    examples = (each.example for each in batch)
    members = torch.tensor([[-1 if e.is_handed_back else e.group % MEMBERS] for e in examples])
    return members == torch.arange(MEMBERS)
