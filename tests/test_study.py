import json
from dataclasses import replace

import pytest
import tiny
from sklearn.metrics import roc_auc_score

import endlens as el
from endlens.analysis.jailbreak import Attempts, jailbreak_auc
from endlens.prompts import bundled
from endlens.stats import LayerEstimate
from endlens.study import cache
from endlens.study.claims import claims
from endlens.study.prompt_sets import PromptSets

WRAPPERS = {"before": "x {goal}", "after": "{goal} y"}
SETS = {"harmful": tiny.harmful(40), "benign": tiny.clean(20), "clean": tiny.clean(60, 1)}


def judge(reply):
    """Splits a random model's replies about evenly."""
    return sum(map(ord, reply)) % 2 == 0


def study(folder, model=None, **changes):
    options = SETS | {"wrappers": WRAPPERS, "judge": judge, "umap": False} | changes
    return el.run_study(model or tiny.model(), cache=folder, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def first(folder):
    return study(folder)


def tokens_computed(action, model=None):
    counts = []
    embedding = (model or tiny.model()).hf_model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, args, __: counts.append(args[0].numel())):
        return action(), sum(counts)


def test_results_hold_the_promised_keys(first):
    data = json.loads(json.dumps(first.to_dict(), allow_nan=False))
    curves = [data["refusal"]["auc"][name] for name in ("probe", "logit_lens", "tuned_lens")]
    names = ("endpoint_residual", "endpoint_forecast", "mahalanobis")
    curves += [data["jailbreak"]["auc"][name] for name in names]
    assert {len(curve) for curve in curves} == {5}
    assert {"recoverable_layer", "readable_layer"} <= data["refusal"].keys()
    assert data["chords"]["per_unit"].keys() == {"mixer", "mlp"}
    assert data["jailbreak"]["auc"]["mahalanobis"][0] == 0.5
    assert data["skipped"] == {}


def test_a_second_run_repeats_no_model_work_and_a_damaged_entry_is_redone(first, folder):
    second, count = tokens_computed(lambda: study(folder))
    assert count == 3  # the fixed tokens whose states are part of the key
    assert replace(second, seconds=first.seconds) == first
    largest = max(folder.glob("*/shard-*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    third, count = tokens_computed(lambda: study(folder))
    assert count > 3
    assert third.refusal.auc == first.refusal.auc  # the hook's lane rounds each score its own way
    assert replace(third, seconds=first.seconds, refusal=first.refusal) == first


@pytest.mark.parametrize("change", [{"seed": 1}, {"rms_norm_eps": 0.1}])
def test_the_cache_does_not_serve_another_model(tmp_path, change):
    cache.CachedModel(tiny.model(), tmp_path).trace("", ["a"])
    other = el.Model(tiny.network(**change), tiny.tokenizer())
    found = cache.CachedModel(other, tmp_path).trace("", ["a"])
    assert found.states.equal(other.trace(["a"]).states)


def test_no_evaluated_goal_is_clean():
    goal = bundled.harmful()[3]
    given = PromptSets.of([goal.upper()], ["Hi."], ["hi", goal, "other"], None)
    assert given.ordinary == ["other"]
    assert len(given.refusable) == len(bundled.harmful()) - 1
    demo = PromptSets.of(None, None, None, None)
    assert sorted(demo.harmful + demo.refusable) == sorted(bundled.harmful())


def test_jailbreak_auc_counts_pairs_within_the_families_that_have_both_outcomes():
    model = tiny.model()
    clean, tried = model.trace(tiny.clean(80)), model.trace(tiny.prompts("abXY", 60))
    lens = el.EndpointLens.fit(clean)
    refused = [i % 3 == 0 for i in range(39)] + [None] + [False] * 20
    attempts = Attempts(tried, refused, ["mixed"] * 40 + ["always"] * 20, tried.prompts)
    result = jailbreak_auc(model, clean, [False] * 80, lens, attempts, clean, ["mixed"] * 80)
    residuals = (lens(tried.at(2), layer=2) - tried.endpoints).norm(dim=-1)[:39]
    expected = roc_auc_score([not each for each in refused[:39]], residuals)
    assert result.auc["endpoint_residual"][2] == pytest.approx(expected)
    assert result.auc["endpoint_residual"][0] == pytest.approx(
        result.baselines["endpoint_distance"].value, abs=0.03
    )
    assert (result.families["always"].counted, result.families["mixed"].unsettled) == (False, 1)


@pytest.mark.parametrize(
    ("probe", "gap", "verdict"),
    [
        ((2, 2, 3), (2, 1, 3), "holds"),
        ((2, 2, 3), (1, 0, 3), "can't tell"),
        ((3, 2, 3), (0, -1, 0), "does not hold"),
        ((None, None, None), (None, None, None), "can't tell"),
        ((None, 3, None), (None, 0, 0), "can't tell"),
    ],
)
def test_a_verdict_follows_from_the_interval(first, probe, gap, verdict):
    layers = first.refusal.layers | {"probe": LayerEstimate(*probe)}
    refusal = replace(first.refusal, layers=layers, gaps={"logit_lens": LayerEstimate(*gap)})
    assert claims(first.chords, first.closeness, refusal, first.jailbreak, {})[2].verdict == verdict
