"""Which tokens the last positions read, in each softmax block."""

from functools import partial
from typing import Any

from torch import Tensor

from endlens.batching import Ids
from endlens.model.parts.hooks import evaluating, hooking
from endlens.model.running.lanes import attending_with
from endlens.model.running.runner import Runner


def attention_rows(runner: Runner, ids: Ids, rows: int) -> dict[int, Tensor]:
    """The last rows of each layer's matrix, averaged over heads. Other mixers have no entry."""
    weights: dict[int, Tensor] = {}

    def keep(layer: int, output: Any) -> None:
        for item in output[1:] if isinstance(output, tuple) else ():
            if isinstance(item, Tensor) and item.shape[-2:] == (len(ids), len(ids)):
                weights[layer] = item[0, :, -rows:].float().mean(dim=0).cpu()

    # Fused kernels never form the weights.
    with hooking() as hooks, evaluating(runner.network), attending_with(runner, "eager"):
        for layer, block in enumerate(runner.anatomy.blocks, 1):
            if block.kind == "softmax" and block.mixer is not None:
                hooks.after_whole(block.mixer, partial(keep, layer))
        runner.network(
            input_ids=runner.tensor(ids[None]), use_cache=False, **runner.last_logits_only
        )
    return weights
