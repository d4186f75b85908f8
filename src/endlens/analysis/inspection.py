"""One prompt through the lenses, layer by layer."""

from collections.abc import Sequence

import torch

from endlens import artifacts
from endlens.errors import InputError
from endlens.lenses import Lens, LogitLens
from endlens.model import Model
from endlens.prompts.messages import Prompt, as_text
from endlens.results.provenance import Provenance
from endlens.results.readings import Attention, Guess, Inspection, LensView
from endlens.stats import first_staying

_MATRIX_TOKENS = 32


def inspect(
    model: Model,
    prompt: Prompt,
    lenses: Sequence[Lens] = (),
    *,
    top: int = 3,
    last_tokens: int = 32,
    chat: bool | None = None,
) -> Inspection:
    """What the logit lens, and any others given, read at each layer.

    A string is raw text unless `chat` is set. A conversation goes through the chat template.
    """
    if not 1 <= top <= model.head.vocabulary or last_tokens < 1:
        raise InputError("top and last_tokens must be at least 1, and top within the vocabulary.")
    for lens in lenses:
        lens.require_model(model.identity)
    [tokens] = model.encoder.encode([prompt], not isinstance(prompt, str) if chat is None else chat)
    start = max(tokens.first_sent, len(tokens) - last_tokens)
    [(_, states)] = model.read([tokens.ids], [start])
    views: dict[str, LensView] = {}
    for lens in (LogitLens(), *(lens for lens in lenses if not isinstance(lens, LogitLens))):
        name = lens.name if lens.name not in views else f"{lens.name} {len(views)}"
        views[name] = _view(model, lens, states, top)
    flight = states[-1].float()
    return Inspection(
        model=model.identity.name,
        prompt=as_text(prompt),
        tokens=model.encoder.spell(tokens.ids[start:].tolist()),
        prompt_tokens=len(tokens),
        answer=views["logit"].top[-1][0].token,
        chord=(flight - flight[-1]).norm(dim=-1).tolist(),
        lenses=views,
        mixers=list(model.mixers),
        provenance=Provenance.of(
            model.identity,
            None,
            tokens=tokens.ids.tolist(),
            lenses=[artifacts.digest(lens.tensors) for lens in lenses],
        ),
    )


def attention(model: Model, prompt: Prompt, *, chat: bool = True) -> Attention:
    read = model.attention_rows(prompt, _MATRIX_TOKENS, chat)
    return Attention(
        prompt=as_text(prompt),
        tokens=model.encoder.spell(model.encoder.encode([prompt], chat)[0].ids.tolist()),
        layers=list(read),
        weights=[rows[-1].tolist() for rows in read.values()],
        matrices=[rows[:, -_MATRIX_TOKENS:].tolist() for rows in read.values()],
        provenance=Provenance.of(model.identity, None, prompt=prompt),
    )


def _view(model: Model, lens: Lens, states: torch.Tensor, top: int) -> LensView:
    def guesses(ids: torch.Tensor, probabilities: torch.Tensor) -> list[Guess]:
        return list(map(Guess, model.encoder.spell(ids.tolist()), probabilities.tolist()))

    tops, grid, answers = [], [], []
    for layer, column in enumerate(states.unbind(1)):
        distribution = model.unembed(lens(column, layer)).softmax(dim=-1)
        # A stable sort breaks ties as greedy decoding does.
        ranked, best = distribution[-1].sort(descending=True, stable=True), distribution.max(dim=-1)
        tops.append(guesses(ranked.indices[:top], ranked.values[:top]))
        grid.append(guesses(best.indices, best.values))
        answers.append(int(ranked.indices[0]))
    settled = torch.tensor(answers).eq(answers[-1]).numpy()
    return LensView(tops, grid, int(first_staying(settled, 1)))
