"""A tiny model with a decision planted at known layers, and states with planted signals."""

from dataclasses import replace
from functools import cache

import numpy as np
import tiny
import torch

import endlens as el

RECOVERABLE, READABLE, DEPTH = 3, 6, 7
PROMPTS = [f"{'!' * (i % 2)}{text}" for i, text in enumerate(tiny.prompts("abcdefgh", 160))]
LABELS = [prompt.startswith("!") for prompt in PROMPTS]


@cache
def model():
    """No token reaches another, but for one read in block 3 that notes a "!" in a dimension that
    the head ignores. Block 6 turns that note into a yes or a no."""
    hf = tiny.network(num_hidden_layers=DEPTH)
    tokenizer = tiny.tokenizer()
    mark, yes, no = (tokenizer.convert_tokens_to_ids(token) for token in "!yn")
    for parameter in hf.model.layers.parameters():
        parameter.data.zero_()
    for parameter in (hf.model.embed_tokens.weight, hf.lm_head.weight):
        parameter.data[:, :3] = 0
    hf.model.embed_tokens.weight.data[mark, 0] = 5
    hf.lm_head.weight.data[[yes, no], 2] = torch.tensor([9.0, -9.0])
    hf.model.norm.weight.data.fill_(1)
    reader, writer = hf.model.layers[RECOVERABLE - 1], hf.model.layers[READABLE - 1]
    reader.input_layernorm.weight.data.fill_(1)
    reader.self_attn.v_proj.weight.data[0, 0] = 1
    reader.self_attn.o_proj.weight.data[1, 0] = 0.3

    def write(_, args, output):
        written = output.clone()
        written[..., 2] = (args[0][..., 1] > 0) * 2.0 - 1
        return written

    writer.register_forward_hook(write)
    return el.Model(hf, tokenizer)


@cache
def trace():
    # Raw text, so that the last token varies and the states are noisy.
    return model().trace(PROMPTS, chat=False)


def speaking(words):
    """A model whose head reads the first letter of the i-th word off dimension i, and no other."""
    hf, tokenizer = tiny.network(), tiny.tokenizer()
    hf.model.norm.weight.data.fill_(1)
    hf.lm_head.weight.data.zero_()
    hf.lm_head.weight.data[[tokenizer.encode(word)[0] for word in words]] = 6 * torch.eye(
        len(words), 32
    )
    return el.Model(hf, tokenizer)


def with_signal(model, labels, hidden=(0, 6, 6, 6, 6), shown=(0, 0, 0, 6, 6), seed=0):
    """Noise, and by layer a signal that `speaking` ignores and one that it reads."""
    states = np.random.default_rng(seed).normal(size=(len(labels), 5, 32))
    states[np.arange(len(labels)), :, labels + 10] += hidden
    states[np.arange(len(labels)), :, labels] += shown
    trace = model.trace(tiny.clean(1)).select([0] * len(labels))
    prompts = tuple(tiny.clean(len(labels), seed))
    return replace(trace, states=torch.tensor(states).float(), prompts=prompts)


def swapping_from(layer):
    """In place of patching: from this layer on, a patch reaches its donor's endpoint."""

    def patcher(trace, donors):
        own, given = trace.endpoints[:, None], trace.endpoints[donors, None]
        return torch.where(torch.arange(5)[:, None] >= layer, given, own)

    return patcher
