"""Flights drawn in three dimensions, and a number for how closely related prompts fly."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec

import numpy as np
import torch
from torch.nn.functional import normalize

from endlens.errors import InputError
from endlens.model import Model
from endlens.prompts.messages import as_text
from endlens.results.geometry import Closeness, Paths, Trajectories
from endlens.stats import Array, Estimate, codes, resampling_weights
from endlens.trace import Trace


def trajectories(
    trace: Trace, model: Model | None = None, *, umap: bool = True, seed: int = 0
) -> Trajectories:
    from sklearn.decomposition import PCA

    trace.require_whole_flights("trajectories")
    points = normalize(trace.states.float(), dim=-1).flatten(0, 1).numpy()
    if len(points) < 5:
        raise InputError(
            "A picture in three dimensions needs at least 5 states. Give more prompts."
        )
    pca = PCA(3, random_state=seed)

    def paths(flat: Array) -> Paths:
        return flat.astype(float).round(5).reshape(len(trace), -1, 3).tolist()  # type: ignore[no-any-return]

    return Trajectories(
        prompts=[as_text(prompt) for prompt in trace.prompts],
        mixers=list(trace.mixers),
        pca=paths(pca.fit_transform(points)),
        variance_explained=pca.explained_variance_ratio_.tolist(),
        umap=paths(_umap(points, seed)) if umap and find_spec("umap") else None,
        top_tokens=None if model is None else _top_tokens(model, trace),
        provenance=trace.provenance(seed),
    )


def closeness(trace: Trace, relations: Sequence[str], *, seed: int = 0) -> Closeness:
    """Compare pairs of prompts that share a relation with pairs that don't."""
    trace.require_whole_flights("closeness")
    if len(relations) != len(trace):
        raise InputError(f"There are {len(trace)} prompts and {len(relations)} relations.")
    same = np.equal.outer(codes(relations), codes(relations))
    masks = [same & ~np.eye(len(same), dtype=bool), ~same]
    if not all(mask.any() for mask in masks):
        raise InputError("closeness needs two relations, and two prompts of one of them.")
    weights = resampling_weights(range(len(trace)), seed)
    total, by_layer = np.zeros(same.shape), []
    for layer, states in enumerate(trace.states.unbind(1)):
        unit = normalize(states.double(), dim=-1).numpy()
        distances = np.sqrt(np.maximum(2 - 2 * unit @ unit.T, 0))
        by_layer.append([float(distances[mask].mean()) for mask in masks])
        total += distances / trace.model.depth if layer else 0

    def mean_over(pairs: Array) -> Array:
        sums = [((weights @ values) * weights).sum(axis=1) for values in (total * pairs, pairs)]
        return sums[0] / np.where(sums[1] > 0, sums[1], np.nan)  # type: ignore[no-any-return]

    within, between = map(mean_over, masks)
    return Closeness(
        relations=list(dict.fromkeys(relations)),
        within=Estimate.of(within),
        between=Estimate.of(between),
        ratio=Estimate.of(within / between),
        within_by_layer=[pair[0] for pair in by_layer],
        between_by_layer=[pair[1] for pair in by_layer],
        mixers=list(trace.mixers),
        provenance=trace.provenance(seed, relations=list(relations)),
    )


def _umap(points: Array, seed: int) -> Array:
    threads = torch.get_num_threads()
    with warnings.catch_warnings(action="ignore"):  # it warns about TensorFlow and about seeding
        from umap import UMAP

        # With few neighbours, each layer's states become an island and the paths zigzag.
        neighbours = min(80, len(points) - 1)
        layout = UMAP(neighbours, n_components=3, min_dist=0.3, init="pca", random_state=seed)
        laid_out = np.asarray(layout.fit_transform(points))
    torch.set_num_threads(threads)  # numba resets the OpenMP pool that it shares with torch
    return laid_out


def _top_tokens(model: Model, trace: Trace) -> list[list[str]]:
    trace.model.require_weights(model.identity, "trace")
    return [model.encoder.spell(model.unembed(row).argmax(dim=-1).tolist()) for row in trace.states]
