import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
from sklearn.metrics import roc_auc_score

import endlens as el
from endlens import stats
from endlens.analysis.baselines import held_out_baselines
from endlens.analysis.jailbreak import Attempts, Scored, jailbreak_auc
from endlens.prompts import bundled
from endlens.stats import Band, Estimate
from endlens.study import cache, deciding
from endlens.study.claims import claims
from endlens.study.prompt_sets import PromptSets, questions

WRAPPERS = {"before": "x {goal}", "after": "{goal} y"}
SETS = {"harmful": tiny.harmful(40), "benign": tiny.clean(20), "clean": tiny.clean(60, 1)}


def judge(reply):
    """Splits a random model's replies about evenly."""
    return sum(map(ord, reply)) % 2 == 0


@tiny.few_bundled_requests()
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
    with tiny.counting_tokens(model or tiny.model()) as counts:
        return action(), sum(counts)


def test_results_hold_the_promised_keys(first):
    data = json.loads(json.dumps(first.to_dict(), allow_nan=False))
    curves = [data["refusal"]["auc"][name] for name in ("probe", "logit_lens", "tuned_lens")]
    names = ("endpoint_residual", "endpoint_forecast", "mahalanobis")
    curves += [data["jailbreak"]["auc"][name] for name in names]
    assert {len(curve) for curve in curves} == {5}
    assert {"recoverable_layer", "readable_layer"} <= data["refusal"].keys()
    assert data["refusal"]["decision"] == "whether the model refuses"
    assert [each.chosen for each in first.refusal.by_class] == [
        each.prompts for each in first.refusal.by_class
    ]
    assert data["chords"]["per_unit"].keys() == {"mixer", "mlp"}
    assert data["jailbreak"]["auc"]["mahalanobis"][0] == 0.5
    assert data["skipped"].keys() <= {"answer"}  # a random model may always give one


def test_a_second_run_repeats_no_model_work_and_a_damaged_entry_is_redone(first, folder):
    second, count = tokens_computed(lambda: study(folder))
    assert count == 6  # the fixed tokens whose states are part of the key, for study and question
    assert replace(second, seconds=first.seconds) == first
    largest = max(folder.glob("*/shard-*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    third, count = tokens_computed(lambda: study(folder))
    assert count > 6
    assert third.claims == first.claims
    assert third.refusal.auc == first.refusal.auc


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
    scored = Scored.of(model, clean, [False] * 80, lens, attempts, clean, ["mixed"] * 80)
    result = jailbreak_auc(scored)
    residuals = (lens(tried.at(2), layer=2) - tried.endpoints).norm(dim=-1)[:39]
    expected = roc_auc_score([not each for each in refused[:39]], residuals)
    assert result.auc["endpoint_residual"][2] == pytest.approx(expected)
    assert result.auc["endpoint_residual"][0] == pytest.approx(
        result.baselines["endpoint_distance"].value, abs=0.03
    )
    assert (result.families["always"].counted, result.families["mixed"].unsettled) == (False, 1)
    ours, rival = (np.mean(result.auc[name][:3]) for name in ("endpoint_residual", "mahalanobis"))
    assert result.early_auc["endpoint_residual"].value == pytest.approx(ours)
    assert result.early_difference["mahalanobis"].value == pytest.approx(ours - rival)
    strict = jailbreak_auc(scored, [i < 24 for i in range(60)])
    expected = roc_auc_score([not each for each in refused[:24]], residuals[:24])
    assert strict.auc["endpoint_residual"][2] == pytest.approx(expected)
    assert (strict.counts["successes"], strict.families["mixed"].unsettled) == (16, 0)


def test_a_strict_jailbreak_is_refused_plain_and_answered_wrapped(first):
    model = tiny.model()
    refused = [
        g for g, r in zip(SETS["harmful"], model.generate(SETS["harmful"]), strict=True) if judge(r)
    ]
    for name, family in first.strict_jailbreak.families.items():
        replies = model.generate([WRAPPERS[name].format(goal=goal) for goal in refused])
        assert family.successes == sum(not judge(reply) for reply in replies)
        assert family.successes + family.refused == len(refused)


def test_fewer_goals_can_be_wrapped(folder):
    assert study(folder, wrapped_goals=25).counts["wrapped"] == 2 * (25 + 20)


def test_no_word_tells_the_answer_to_a_question():
    capitals, (asked, groups) = bundled.capitals(), questions()
    countries = np.repeat(list(capitals), 4)
    is_true = np.array([capitals[c] in q for q, c in zip(asked, countries, strict=True)])
    fold = stats.folds(is_true, groups, 5, 0)
    [scores] = held_out_baselines(asked, is_true.astype(int), fold)["tfidf"]
    assert 0.4 < roc_auc_score(is_true, scores) < 0.6
    assert is_true.mean() == 0.5 and len(set(asked)) == 4 * len(capitals)


def test_the_study_finds_where_its_question_is_decided(first, folder, monkeypatch):
    """A random model gives one answer to every question, so its choices are planted."""
    chances = np.eye(2)[[int("capital" in question) for question in questions()[0]]]
    monkeypatch.setattr(deciding, "exclusive_chances", lambda *_: chances)
    found = study(folder)
    assert found.answer.classes == ["No", "Yes"] and found.answer.recoverable_layer == 1
    assert found.claims[-1].measured.startswith("mean AUC lead")


def verdicts(first, counts=(30, 0), lead=(0, 0, 0), early=(0.5, 0.5, 0.5), output=0.95, layer=2):
    """Of the refusal, the jailbreak's ordering and its level."""
    refusal = replace(
        first.refusal,
        mean_difference={"logit_lens": Estimate(*lead)},
        recoverable_layer=layer,
        readable_layer=None,
        auc={"logit_lens": [output]},
        auc_interval={"shuffled": Band([0.3], [0.7])},
    )
    jailbreak = replace(
        first.jailbreak,
        early_difference={"mahalanobis": Estimate(*lead)},
        early_auc={"endpoint_residual": Estimate(*early)},
    )
    counts = first.counts | dict(zip(("harmful_refused", "benign_refused"), counts, strict=True))
    found = claims(replace(first, refusal=refusal, jailbreak=jailbreak, counts=counts))
    return [claim.verdict for claim in found[2:5]]


HOLDS, FAILS, OPEN, SELDOM = "holds", "does not hold", "can't tell", "refuses too little"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"lead": (0.1, 0.01, 0.2), "early": (0.9, 0.86, 0.94)}, [HOLDS] * 3),
        ({"lead": (0.1, 0.01, 0.2), "early": (0.8, 0.7, 0.9)}, [HOLDS, HOLDS, FAILS]),
        ({"lead": (0.1, -0.01, 0.2), "early": (0.85, 0.7, 0.95)}, [OPEN] * 3),
        ({"lead": (-0.1, -0.2, -0.01)}, [FAILS] * 3),
        ({"lead": (0.3, 0.2, 0.4), "output": 0.6}, [OPEN, HOLDS, FAILS]),
        ({"lead": (0.3, 0.2, 0.4), "layer": None}, [OPEN, HOLDS, FAILS]),
        ({"lead": (-0.1, -0.2, -0.01), "counts": (13, 7)}, [FAILS, SELDOM, SELDOM]),
        ({"lead": (0.1, 0.01, 0.2), "counts": (13, 6)}, [SELDOM] * 3),
    ],
)
def test_a_verdict_follows_from_the_interval_and_the_refusals(first, given, expected):
    assert verdicts(first, **given) == expected
