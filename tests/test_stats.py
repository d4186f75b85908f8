import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.covariance import LedoitWolf
from sklearn.metrics import roc_auc_score

import endlens as el
from endlens import stats
from endlens.fitting.distances import mahalanobis


@given(st.integers(0, 10**6))
def test_weighted_auc_once_if_equal_equals_scikit_learns(seed):
    random = np.random.default_rng(seed)
    labels, scores = np.arange(30) % 3 == 0, random.integers(0, 6, 30)
    weights = random.integers(1, 4, (3, 30))
    expected = [roc_auc_score(labels, scores, sample_weight=row) for row in weights]
    assert stats.auc(scores, labels, weights=weights) == pytest.approx(expected)


def test_recognising_the_stratum_earns_nothing():
    strata, labels = np.repeat([0, 1], 10), np.array([True] + [False] * 9 + [True] * 9 + [False])
    assert stats.auc(strata, labels)[0] == 0.9
    assert stats.auc(strata, labels, strata)[0] == 0.5


def test_a_goal_stays_in_one_fold_and_is_resampled_whole():
    goals, labels = np.repeat(range(30), 5), np.random.default_rng(0).random(150) < 0.4
    assert not np.ptp(stats.folds(labels, goals, 5, 0).reshape(30, 5), axis=1).any()
    assert not np.ptp(stats.resampling_weights(goals, 0).reshape(-1, 30, 5), axis=2).any()


def test_first_layers():
    curves = np.array([[0.5, 0.95, 0.8, 0.9, 1], [0.5, 0.95, 1, 1, 0.6], [0.5] * 5]).T
    assert stats.first_staying(curves, 0.9).tolist() == [3, 5, 5]
    assert stats.first_reaching(curves, 0.9).tolist() == [1, 1, 5]


def test_one_mistake_leaves_a_held_out_aucs_interval_near_1():
    members, fold = np.arange(50) % 2 == 0, np.arange(50) // 10
    scores, weights = members * 2.0, stats.resampling_weights(range(50), 0)
    scores[[0, 1]] = 0.5, 1
    [draws] = stats.held_out_auc(scores[None], members[None], fold, weights, taught=True)
    assert draws[0] == 124 / 125 and 0.8 < stats.Estimate.of(draws).low < 0.97


def test_the_distance_between_two_nevers_is_unknown():
    never, often = np.full(100, 9), np.where(np.arange(100) % 5 == 1, 9, 3)
    assert stats.LayerEstimate.between(never, never, 9) == stats.LayerEstimate(None, None, None)
    assert stats.LayerEstimate.between(often, often, 9) == stats.LayerEstimate(0, -9, 9)


@pytest.mark.parametrize("sizes", [3, np.arange(1, 21)])
def test_a_shuffle_keeps_the_labels_of_a_group_alike(sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(range(20), sizes))
    for labels in stats.shuffled(groups % 2, groups, 5, 0):
        assert len(set(groups[labels == 1])) == 10 and (labels != groups % 2).any()
        assert len(set(zip(groups, labels, strict=True))) == 20


@pytest.mark.parametrize("size", [1, 5])
def test_a_rate_covers_however_alike_the_rows_of_a_group_are(size):
    random, groups = np.random.default_rng(0), np.repeat(range(40), size)
    samples = [(random.random(40) < 0.7)[groups] for _ in range(400)]
    found = [stats.grouped_rate(hits, groups) for hits in samples]
    assert 0.94 < np.mean([each.low <= 0.7 <= each.high for each in found]) < 0.995
    assert found[0].low == pytest.approx(stats.rate(samples[0].sum() / size, 40).low)


def test_groups_that_share_a_row_are_joined():
    assert stats.linked("aabbcd", [1, 2, 2, 3, 4, 4]).tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("hits", [0, 3, 40])
def test_rate_interval_equals_scipys(hits):
    found = stats.rate(hits, 40)
    assert (found.low, found.high) == pytest.approx(tuple(binomtest(hits, 40).proportion_ci()))


def test_conformal_threshold_keeps_its_promise():
    random = np.random.default_rng(0)
    results = [stats.conformal_threshold(random.random(249), 0.02) for _ in range(2000)]
    true_rates, promise = 1 - np.array([t for t, _ in results]), results[0][1]
    assert promise.value == 0.02
    assert true_rates.mean() == pytest.approx(0.02, abs=0.001)
    covered = (promise.low < true_rates) & (true_rates < promise.high)
    assert covered.mean() == pytest.approx(0.95, abs=0.02)
    with pytest.raises(el.InputError, match="at least 99 "):
        stats.conformal_threshold(range(98), 0.01)


def test_mahalanobis_survives_points_that_coincide():
    assert mahalanobis(torch.ones(5, 8), 0)(torch.ones(2, 1, 8)).tolist() == [0, 0]


def test_mahalanobis_equals_scikit_learns():
    random = np.random.default_rng(0)
    clean, new = np.split(random.normal(size=(70, 40)) @ random.normal(size=(40, 40)) + 9, [30])
    found = mahalanobis(torch.tensor(clean), 1)(torch.tensor(new)[:, None])
    assert found.numpy() ** 2 == pytest.approx(LedoitWolf().fit(clean).mahalanobis(new), rel=1e-3)
