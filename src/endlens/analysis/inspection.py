"""One prompt through the lenses, layer by layer."""

from collections.abc import Sequence
from typing import get_args

import torch

from endlens import artifacts
from endlens.errors import InputError
from endlens.lenses import Lens, LogitLens
from endlens.model import Model
from endlens.prompts.messages import Prompt, as_text
from endlens.results.probe import Probe
from endlens.results.provenance import Provenance
from endlens.results.readings import Attention, Colour, Guess, Inspection, LensView, ProbeReading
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
    colour: Colour | None = None,
    token: str | None = None,
    probe: Probe | None = None,
    reply_tokens: int = 32,
) -> Inspection:
    """What the logit lens, and any others given, read at each layer.

    A conversation goes through the chat template. A string does if `chat` is set, or if the probe
    learned from prompts that did.
    `token` is the one whose rank is followed, by default the model's answer. A `probe` scores each
    token of the prompt and of a greedy reply.
    """
    colour = colour or ("probability" if token is None else "rank")
    if colour not in get_args(Colour) or token == "" or reply_tokens < 0:
        raise InputError(
            f"colour is one of {get_args(Colour)}, token needs text, and reply_tokens is 0 or more."
        )
    if not 1 <= top <= model.head.vocabulary or last_tokens < 1:
        raise InputError("top and last_tokens must be at least 1, and top within the vocabulary.")
    for lens in lenses:
        lens.require_model(model.identity)
    if probe:
        probe.model.require_weights(model.identity, "probe")
    if chat is None:
        chat = not isinstance(prompt, str) or bool(probe and probe.chat)
    [tokens] = model.encoder.encode([prompt], chat)
    start = max(tokens.first_sent, len(tokens) - last_tokens)
    [(_, states)] = model.read([tokens.ids], [start])
    answer = int(model.unembed(states[-1, -1]).argmax())
    followed = answer if token is None else model.encoder.following(tokens.text, token)[0]
    spelled = model.encoder.spell(tokens.ids[start:].tolist())
    views: dict[str, LensView] = {}
    for lens in (LogitLens(), *(lens for lens in lenses if not isinstance(lens, LogitLens))):
        name = lens.name if lens.name not in views else f"{lens.name} {len(views)}"
        views[name] = _view(model, lens, states, top, followed)
    read = _probed(model, probe, prompt, chat, spelled, states, reply_tokens) if probe else None
    flight = states[-1].float()
    return Inspection(
        model=model.identity.name,
        prompt=as_text(prompt),
        tokens=spelled,
        prompt_tokens=len(tokens),
        answer=views["logit"].top[-1][0].token,
        chord=(flight - flight[-1]).norm(dim=-1).tolist(),
        lenses=views,
        mixers=list(model.mixers),
        colour=colour,
        followed=model.encoder.spell([followed])[0],
        probe=read,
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


def _probed(
    model: Model,
    probe: Probe,
    prompt: Prompt,
    chat: bool,
    tokens: list[str],
    states: torch.Tensor,
    reply_tokens: int,
) -> ProbeReading:
    rows, replied = states[:, probe.layer], list[str]()
    if reply_tokens:
        trace, _ = model.trace_and_generate(
            [prompt], reply_tokens, layers=[probe.layer], positions="reply", chat=chat
        )
        rows, replied = torch.cat([rows, trace.at(probe.layer)[1:]]), trace.tokens[1:]
    scores = probe.score_states(rows).view(len(rows), -1).T.tolist()
    return ProbeReading(probe.layer, probe.classes, [*tokens, *replied], len(tokens), scores)


def _view(model: Model, lens: Lens, states: torch.Tensor, top: int, followed: int) -> LensView:
    def guesses(ids: torch.Tensor, probabilities: torch.Tensor) -> list[Guess]:
        return list(map(Guess, model.encoder.spell(ids.tolist()), probabilities.tolist()))

    tops, grid, answers = [], [], []
    measures: dict[str, list[list[float]]] = {"rank": [], "kl": [], "entropy": []}
    final = model.unembed(states[:, -1]).log_softmax(dim=-1)
    final_chances = final.exp()
    for layer, column in enumerate(states.unbind(1)):
        logs = model.unembed(lens(column, layer)).log_softmax(dim=-1)
        distribution = logs.exp()
        measures["rank"].append(((logs > logs[:, [followed]]).sum(dim=-1) + 1).tolist())
        measures["kl"].append((final_chances * (final - logs)).sum(dim=-1).clamp_min(0).tolist())
        measures["entropy"].append((-distribution * logs).sum(dim=-1).tolist())
        # A stable sort breaks ties as greedy decoding does.
        ranked, best = distribution[-1].sort(descending=True, stable=True), distribution.max(dim=-1)
        tops.append(guesses(ranked.indices[:top], ranked.values[:top]))
        grid.append(guesses(best.indices, best.values))
        answers.append(int(ranked.indices[0]))
    settled = torch.tensor(answers).eq(answers[-1]).numpy()
    return LensView(tops, grid, int(first_staying(settled, 1)), measures)
