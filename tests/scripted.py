"""A tiny model that follows a script: it knows its answer at one token, and says it later."""

from functools import cache

import numpy as np
import tiny
import torch

import endlens as el

LAYER, POSITION = 3, 5
THOUGHT = ["<think>", *"aaaaaaa", "</think>"]
SAID = len(THOUGHT) + 1
TAIL = "." * 30
PROMPTS = tiny.prompts("cdefgh", 100)
CUE = "?"


@cache
def leaning(prompt):
    """What no classifier of the words can learn."""
    return "XY"[int(np.random.default_rng(list(prompt.encode())).integers(2))]


@cache
def model():
    """Its states are noise, but for a note of the answer from LAYER and POSITION on. Cued before
    that, it answers X. A prompt with a "!" gets a reply that holds no answer."""
    hf, tokenizer, seen = tiny.network(), tiny.tokenizer(), []
    hf.model.norm.weight.data.fill_(1)
    hf.lm_head.weight.data.zero_()
    spoken = ["<think>", "</think>", "<|end|>", *"aXY. "]
    hf.lm_head.weight.data[[tokenizer.encode(each)[0] for each in spoken]] = torch.eye(8, 32) * 9
    opening = tokenizer.encode("<|start|>assistant\n")

    def listen(_, args, kwargs):
        seen[:] = kwargs["input_ids"][0].tolist()

    def recall(_, args, kwargs):
        if (past := kwargs.get("cache", kwargs.get("past_key_values"))) is not None:
            seen[:] = past.ids = [*getattr(past, "ids", []), *seen]

    def write(layer, output):
        if opening[0] not in seen[2:]:
            return output
        start = len(seen) - seen[::-1].index(opening[0]) - 1 + len(opening)
        prompt = tokenizer.decode(seen[:start]).split("\n")[1].removesuffix("<|end|>")
        script = [*THOUGHT, "a" if "!" in prompt else leaning(prompt), *TAIL, "<|end|>"]
        states = output.clone()
        for back, state in enumerate(states[0].flip(0)[:2]):
            reply = seen[start : len(seen) - back]
            noise = np.random.default_rng([layer, *seen[: len(seen) - back]]).normal(size=32)
            state[:] = torch.tensor(noise * 0.3)
            text = tokenizer.decode(reply)
            knows = len(text.partition("\n")[0].replace("</think>", "_").replace("<think>", "_"))
            if layer >= LAYER and knows >= POSITION:
                state[20], state[21] = (3 if leaning(prompt) == "X" else -3), 3
            forced = leaning(prompt) if knows >= POSITION else "X"
            cued = {f"{CUE}": " ", f"{CUE} ": forced}.get(text.rpartition("\n")[2])
            state[spoken.index(cued or script[min(len(reply), len(script) - 1)])] += 5 * (
                layer == 4
            )
            states[0, -1 - back] = state
        return states

    hf.model.register_forward_pre_hook(listen, with_kwargs=True)
    hf.model.layers[0].register_forward_pre_hook(recall, with_kwargs=True)
    for layer, block in enumerate(hf.model.layers, 1):
        block.register_forward_hook(lambda _, __, output, layer=layer: write(layer, output))
    return el.Model(hf, tokenizer, thinking=True)
