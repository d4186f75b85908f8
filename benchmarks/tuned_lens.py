"""Fit a tuned lens beside the published recipe on some WikiText articles; measure on others."""

import argparse
import random
import re
import time
from functools import partial
from pathlib import Path

import torch

import endlens as el
from endlens.lenses.sources import PASSAGE_TOKENS
from endlens.lenses.tuned import STEPS


def published_recipe(model, texts, seconds):
    """Identity start, SGD with Nesterov momentum, rate 1.0 decaying linearly, clipping at 1."""
    passages = [ids for text in texts for ids in model.encoder.passages(text, PASSAGE_TOKENS)]
    shapes = {"weight": (model.width, model.width), "bias": (model.width,)}
    tensors = {
        f"{layer}.{name}": torch.zeros(shape, requires_grad=True)
        for layer in range(model.depth)
        for name, shape in shapes.items()
    }
    lens, weights = el.TunedLens(model.identity, tensors), list(tensors.values())
    # The recipe's rate is scaled by 1 - momentum, as tuned-lens does.
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-3)
    chance, started = random.Random(0), time.perf_counter()
    while (pace := 1 - (time.perf_counter() - started) / seconds) > 0:
        [(_, states)] = model.read([chance.choice(passages)], [0])
        final = model.unembed(states[:, -1]).softmax(dim=-1)
        optimizer.zero_grad()
        for layer in range(model.depth):
            logits = model.head(lens(states[:, layer], layer)).float()
            torch.nn.functional.cross_entropy(logits, final).backward(
                inputs=list(lens.parts(layer).values())
            )
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.param_groups[0]["lr"] = 0.1 * pace
        optimizer.step()
    return el.TunedLens(model.identity, {name: each.detach() for name, each in tensors.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype")
    parser.add_argument("--characters", type=int, default=200_000, help="how much endlens reads")
    parser.add_argument("--steps", type=int, nargs="+", default=[0, STEPS], help="a fit for each")
    parser.add_argument("--seconds", type=float, default=600, help="the recipe's time")
    arguments = parser.parse_args()
    articles = re.split(r"(?m)^(?= = [^=].* = $)", arguments.wikitext.read_text("utf-8"))[1:]
    fitting, held_out = articles[:-12], [article[:1000] for article in articles[-12:]]
    model = el.Model.load(arguments.model, dtype=arguments.dtype, device="cpu")
    some = [article[: arguments.characters // len(fitting)] for article in fitting]
    fits = {"logit lens": el.LogitLens}
    for steps in arguments.steps:
        fits[f"endlens, {steps} steps"] = partial(el.TunedLens.fit, model, some, steps=steps)
    if arguments.seconds:
        fits["published recipe"] = lambda: published_recipe(model, fitting, arguments.seconds)
    for name, fit in fits.items():
        started = time.perf_counter()
        lens = fit()
        seconds, kl = time.perf_counter() - started, lens.evaluate(model, held_out).kl[:-1]
        by_layer = " ".join(f"{value:.2f}" for value in kl)
        print(f"{name}: {seconds:.0f} s, mean KL {sum(kl) / len(kl):.3f}; {by_layer}", flush=True)


if __name__ == "__main__":
    main()
