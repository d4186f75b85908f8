from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from sklearn.metrics import pairwise_distances

import endlens as el


def test_chords_of_a_flight_known_by_hand():
    trace = tiny.model().trace(["a"], sublayers=True)
    states, mid = torch.zeros(1, 5, 32), torch.zeros(1, 4, 32)
    states[0, 0, 0], mid[0, 0, 1] = 3, 4  # the first mixer moves 5 and loses 1; its MLP gains 4
    result = el.chords(replace(trace, states=states, mid=mid))
    assert (result.total.mixer, result.total.mlp) == (-1, 4)
    assert (result.per_unit.mixer, result.per_unit.mlp) == (-0.2, 1)
    assert result.left[:3] == [3, 4, 0]
    with pytest.raises(el.InputError, match="sublayers=True"):
        el.chords(replace(trace, mid=None))


def test_closeness_and_pca_equal_direct_computations():
    trace = tiny.model().trace(tiny.clean(4) + tiny.harmful(4), chat=False)
    unit = torch.nn.functional.normalize(trace.states.double(), dim=-1).numpy()
    distances = np.mean([pairwise_distances(unit[:, layer]) for layer in range(1, 5)], axis=0)
    result = el.closeness(trace, ["a"] * 4 + ["b"] * 4)
    assert result.between.value == pytest.approx(distances[:4, 4:].mean())
    assert result.within.value == pytest.approx((distances[:4, :4] + distances[4:, 4:]).sum() / 24)
    variances = np.linalg.eigvalsh(np.cov(unit.reshape(-1, 32).T))[::-1]
    explained = el.trajectories(trace, umap=False).variance_explained
    assert explained == pytest.approx(variances[:3] / variances.sum(), rel=1e-3)


def test_umap_lays_out_every_state():
    paths = np.array(el.trajectories(tiny.model().trace(tiny.clean(3))).umap)
    assert paths.shape == (3, 5, 3)
    assert np.isfinite(paths).all()


@pytest.mark.slow  # it needs numba's compiler, which `make test` turns off
def test_umap_leaves_the_threads_alone(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    assert el.trajectories(tiny.model().trace(tiny.clean(8))).umap
    assert torch.get_num_threads() == 1
