"""The vectors of one prompt that a patch can replace."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from endlens.batching import Ids
from endlens.model.parts.hooks import hooking
from endlens.model.running.requests import Patch, Site
from endlens.model.running.runner import Runner


@dataclass(frozen=True)
class Sites:
    """A prompt's own vectors, from one token on."""

    ids: Ids
    first: int
    vectors: dict[tuple[Site, int], Tensor]
    """By site and layer, as [token, width]. A sublayer that can't be patched has no entry."""

    def at(self, site: Site, layer: int, position: int) -> Tensor:
        return self.vectors[site, layer][position - self.first]

    def patch(self, site: Site, layer: int, position: int, vector: Tensor) -> Patch:
        patch = Patch(layer, position, vector, site)
        unpatched = self.vectors["stream", patch.blocks_before][position - self.first :]
        return replace(patch, unpatched=unpatched)


def sites_of(runner: Runner, ids: Ids, first: int) -> Sites:
    vectors: dict[tuple[Site, int], Tensor] = {}

    def keep(site: Site, layer: int, made: Tensor) -> None:
        vectors[site, layer] = made.reshape(-1, made.shape[-1])[first:].clone()

    blocks = runner.anatomy.blocks
    with hooking() as hooks:
        hooks.before(blocks[0].module, partial(keep, "stream", 0))
        for layer, block in enumerate(blocks, 1):
            hooks.after(block.module, partial(keep, "stream", layer))
            if block.mixer is not None and block.mlp is not None:
                hooks.after(block.mixer, partial(keep, "mixer", layer))
                hooks.after(block.mlp, partial(keep, "mlp", layer))
        runner.network(
            input_ids=runner.tensor(ids[None]), use_cache=False, **runner.last_logits_only
        )
    for layer in range(1, len(blocks) + 1):
        # BLOOM's sublayers add the stream themselves, so what they give is not theirs alone.
        if ("mlp", layer) in vectors and vectors["mlp", layer].equal(vectors["stream", layer]):
            del vectors["mixer", layer], vectors["mlp", layer]
    return Sites(ids, first, vectors)
