"""Which tokens the last position reads, in each softmax block."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from endlens.model.runner import Feed, Runner, Taps
from endlens.model.tokens import Ids


def last_token_attention(runner: Runner, ids: Ids) -> dict[int, Tensor]:
    """Weights over the tokens, averaged over heads, by layer. Other mixers have no entry."""
    weights: dict[int, Tensor] = {}

    def keep(layer: int, output: Any) -> None:
        for item in output[1:] if isinstance(output, tuple) else ():
            if isinstance(item, Tensor) and item.shape[-2:] == (len(ids), len(ids)):
                weights[layer] = item[0, :, -1].float().mean(dim=0).cpu()

    fused = runner.config._attn_implementation
    with runner.lender.lend() as hooks:
        for layer, block in enumerate(runner.anatomy.blocks, 1):
            if block.kind == "softmax" and block.mixer is not None:
                hooks.after_whole(block.mixer, partial(keep, layer))
        # Fused kernels never form the weights.
        runner.config._attn_implementation = "eager"
        try:
            runner.run(Feed(ids[None], np.array([0])), Taps((runner.depth,)))
        finally:
            runner.config._attn_implementation = fused
    return weights
