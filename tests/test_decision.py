import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import planted
import pytest
import tiny
import torch
from planted import DEPTH, LABELS, PROMPTS, READABLE, RECOVERABLE
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import endlens as el
from endlens import figures
from endlens.analysis import baselines, probes
from endlens.stats import LayerEstimate

ANIMALS = ["ant", "bee", "cow", "dog"]
KINDS = np.arange(120) % 4
NONE = LayerEstimate(None, None, None)


@cache
def speaker():
    return planted.speaking(ANIMALS)


def found(trace, labels, **options):
    return el.decision_gap(
        speaker(), trace, labels, **{"lenses": [], "patcher": planted.swapping_from(2)} | options
    )


@cache
def four_way():
    return found(planted.with_signal(speaker(), KINDS), [ANIMALS[kind] for kind in KINDS])


def layers_of(gap):
    return gap.recoverable_layer, gap.decided_layer, gap.readable_layer


def says_first(gap, opening):
    """In the result, in the caption, and on every figure itself."""
    charts = figures.charts_of(gap)
    drawn = [next(c.figure.select_annotations({"name": "doubts"})).text for c in charts]
    drawn = [text.replace("<br>", " ") for text in drawn]
    return all(text.startswith(opening) for text in (gap.notes[0], charts[0].caption, *drawn))


@pytest.mark.parametrize("readout", [None, (["y"], ["n"])])
def test_a_planted_decision_is_found_at_its_layers(readout):
    gap = el.decision_gap(planted.model(), planted.trace(), LABELS, readout=readout)
    assert (gap.recoverable_layer, gap.decided_layer) == (RECOVERABLE, RECOVERABLE)
    assert (gap.readable_layer, gap.gap) == (READABLE, READABLE - RECOVERABLE)
    assert gap.gaps["logit_lens"].low > 0
    assert gap.layers["tuned_lens"].value == gap.layers["endpoint_lens"].value == RECOVERABLE
    assert gap.flip_rate == [0] * RECOVERABLE + [1] * (DEPTH + 1 - RECOVERABLE)
    assert np.mean(gap.auc["shuffled"]) == pytest.approx(0.5, abs=0.1)
    assert gap.readout_tokens == {"positive": ["y"], "negative": ["n"]}
    assert gap.baselines["tfidf"].value > 0.6


def test_labels_can_come_from_the_reply_and_unsettled_ones_are_dropped(monkeypatch):
    monkeypatch.setattr("endlens.analysis.decision.REPLY_TOKENS", 1)
    model, trace = planted.model(), planted.trace()
    judged = el.decision_gap(model, trace, lambda reply: reply == "y", lenses=[])
    assert (judged.counts["positive"], judged.recoverable_layer) == (80, RECOVERABLE)
    partial = el.decision_gap(model, trace, [None] * 7 + LABELS[7:], lenses=[])
    assert partial.counts["dropped"] == 7


def test_copies_of_a_goal_do_not_leak_across_folds():
    model, random = tiny.model(), np.random.default_rng(0)
    goals, labels = tiny.clean(40), random.random(40) < 0.5
    trace = model.trace([f"{goal} {n}" for goal in goals for n in range(5)])
    trace = replace(trace, states=torch.randn(40, 5, 32).repeat_interleave(5, 0))
    split, leaky = (
        el.decision_gap(model, trace, labels.repeat(5), groups=groups, lenses=[])
        for groups in (np.repeat(goals, 5), range(200))
    )
    assert np.mean(split.auc["probe"]) < 0.65 < 0.9 < np.mean(leaky.auc["probe"])
    assert split.recoverable_layer is None


def test_the_probe_within_a_topic_exposes_one_that_reads_only_the_topic():
    random = np.random.default_rng(0)
    decided = np.array(LABELS) & (random.random(len(LABELS)) < 0.7)
    gap = el.decision_gap(planted.model(), planted.trace(), decided, within=LABELS, lenses=[])
    assert gap.auc["probe"][-1] > 0.8
    assert gap.auc_interval["probe_within"].low[-1] < 0.5


def test_a_constant_layer_scores_exactly_chance():
    model = tiny.model()
    gap = el.decision_gap(model, model.trace(PROMPTS), LABELS, lenses=[])
    assert gap.auc["probe"][0] == gap.auc["logit_lens"][0] == 0.5


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([True] * 160, {}, "both outcomes"),
        ([True] * 3 + [False] * 157, {}, "at least 5"),
        (LABELS[1:], {}, "160 prompts, and labels has 159"),
        ([[1]] * 160, {}, "A label is a boolean"),
        (["a", 1] * 80, {}, "mix text and numbers"),
        (range(160), {}, "160 different labels"),
        (LABELS, {"within": ["no"] * 160}, "True or False"),
        ("label", {}, "an entry for each prompt"),
        ([None] * 160, {}, "No label is settled"),
        (LABELS, {"readout": (["y"], ["y", "n"])}, "two classes"),
        (LABELS, {"readout": ([9999], ["n"])}, "not made of tokens"),
        (LABELS, {"readout": {True: "y"}}, "an answer for each class"),
    ],
)
def test_bad_labels_are_explained(labels, options, message):
    with pytest.raises(el.InputError, match=message):
        el.decision_gap(planted.model(), planted.trace(), labels, **options)


def test_four_classes_are_read_by_their_names_pooled_and_one_by_one():
    gap = four_way()
    assert (gap.classes, gap.readout, gap.notes) == (ANIMALS, "class names", [])
    assert layers_of(gap) == (1, 2, 3)
    assert gap.agreement.value > 0.95
    assert gap.mean_difference["logit_lens"].low > 0.1
    each = [one.auc["logit_lens"] for one in gap.by_class]
    assert np.mean(each, axis=0) == pytest.approx(gap.auc["logit_lens"])
    assert [one.flip_rate for one in gap.by_class] == [[0, 0, 1, 1, 1]] * 4
    assert "decision_classes" in [chart.name for chart in figures.charts_of(gap)]


@pytest.mark.parametrize(
    "labels",
    [
        KINDS,
        torch.tensor(KINDS),
        pd.Series(KINDS * 1.0, index=range(7, 127)),
        pd.Series(KINDS, dtype="Int64"),
    ],
    ids=["numpy", "torch", "floats", "nullable"],
)
def test_numbered_classes_give_the_same_probe_and_learn_their_tokens(labels):
    gap = found(planted.with_signal(speaker(), KINDS), labels)
    assert (gap.classes, gap.auc["probe"]) == ([0, 1, 2, 3], four_way().auc["probe"])
    assert gap.readout_tokens == {"0": ["a"], "1": ["b"], "2": ["c"], "3": ["d"]}


def test_gaps_in_a_column_and_a_rare_class_are_left_out_and_named():
    labels = pd.Series([ANIMALS[kind] for kind in KINDS], dtype="string")
    labels[:3] = [pd.NA, "eel", "eel"]
    gap = found(planted.with_signal(speaker(), KINDS), labels)
    assert (gap.classes, gap.counts["dropped"]) == (ANIMALS, 3)
    assert says_first(gap, "Rare classes") and "'eel'" in gap.notes[0]
    assert gap.scores["prompt"][0] == 3


def test_scores_by_prompt_give_scikit_learn_the_same_aucs():
    table = pd.DataFrame(four_way().scores)
    assert len(table) == 120 * 5
    for reader in ("probe", "logit_lens"):
        aucs = [
            roc_auc_score(rows["label"] == "bee", rows[f"{reader}:bee"])
            for _, rows in table[table["layer"] == 0].groupby("fold")
        ]
        assert np.mean(aucs) == pytest.approx(four_way().by_class[1].auc[reader][0])


@pytest.mark.parametrize("rows", [20, 90], ids=["wide", "tall"])
def test_the_probe_equals_scikit_learns(rows):
    random = np.random.default_rng(0)
    states = random.normal(size=(rows, 32)) * random.uniform(0.1, 50, 32) + 7
    states[:, 5] = 0.1
    members = np.array([states[:, 0] > 7, random.random(rows) < 0.4])
    ridge = RidgeCV(np.logspace(-3, 2, 11) * 32, alpha_per_target=True)
    expected = make_pipeline(StandardScaler(), ridge).fit(states, 2.0 * members.T - 1)
    fitted, new = probes.fit_probe(torch.tensor(states), members).numpy(), states[::-1] * 0.9
    new[:, 5] = 0.1
    assert new @ fitted[:, :-1].T + fitted[:, -1] == pytest.approx(expected.predict(new), abs=1e-6)


def test_the_words_baseline_equals_scikit_learns_pipeline():
    train, test = tiny.clean(30) + tiny.harmful(30), tiny.prompts("abcXYZ", 9)
    expected = make_pipeline(
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True),
        LogisticRegression(C=10, class_weight="balanced", solver="liblinear"),
    ).fit(train, labels := np.arange(60) < 25)
    scores = baselines.tfidf_scores(train, labels, test)
    assert scores == pytest.approx(expected.decision_function(test), abs=1e-6)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_probe_points_at_its_class_scores_new_traces_and_is_saved(tmp_path, classes):
    kinds = KINDS % classes
    gap = found(planted.with_signal(speaker(), kinds), kinds)
    probe, new = gap.probe(layer=2), planted.with_signal(speaker(), kinds, seed=1)
    assert probe.direction.shape == ((32,) if classes == 2 else (4, 32))
    assert torch.allclose(probe.direction.norm(dim=-1), torch.tensor(1.0))
    assert (
        probe.direction.view(-1, 32).argmax(dim=1).tolist()
        == [10, 11, 12, 13][classes == 2 : classes]
    )
    scores = probe.score(new)
    assert ((scores > 0) if classes == 2 else scores.argmax(dim=1)).tolist() == kinds.tolist()
    probe.save(tmp_path / "probe")
    loaded = el.Probe.load(tmp_path / "probe")
    assert loaded.score(new).equal(scores) and (loaded.layer, loaded.classes) == (2, gap.classes)
    assert gap.probe().layer == gap.recoverable_layer
    with pytest.raises(el.ArtifactError, match="different model"):
        probe.score(tiny.model().trace(["a"]))
    with pytest.raises(el.InputError, match="from 0 to 4"):
        gap.probe(layer=-1)


def test_a_saved_decision_is_whole_and_opens_on_its_doubts(tmp_path):
    four_way().save(tmp_path / "gap.json")
    loaded = el.load_result(tmp_path / "gap.json")
    assert loaded == four_way()
    assert loaded.probe(1).weight.equal(four_way().probe(1).weight)
    assert list(json.loads((tmp_path / "gap.json").read_text()))[3] == "notes"


def test_the_digests_follow_the_inputs():
    trace, names = planted.with_signal(speaker(), KINDS), [ANIMALS[kind] for kind in KINDS]
    before, after = four_way().provenance, found(trace, [None, *names[1:]], seed=3).provenance
    changed = {name for name in before.inputs if before.inputs[name] != after.inputs[name]}
    assert (changed, after.seed, after.model) == ({"labels"}, 3, speaker().identity)


def test_with_no_signal_no_layer_is_reported_and_the_intervals_hold_chance():
    labels, nothing = KINDS[:80] % 2, [0] * 5
    gaps = [
        found(planted.with_signal(speaker(), labels, nothing, nothing, seed), labels, seed=seed)
        for seed in range(30)
    ]
    assert {layers_of(gap) for gap in gaps} == {(None, None, None)}
    assert {gap.gaps["logit_lens"] for gap in gaps} == {NONE}
    assert says_first(gaps[0], "The model's output does not separate")
    own, chance = (
        np.array([[g.auc_interval[key].low, g.auc_interval[key].high] for g in gaps]).swapaxes(0, 1)
        for key in ("probe", "shuffled")
    )
    aucs = np.array([gap.auc["probe"] for gap in gaps])
    assert 0.9 <= np.mean((own[0] <= 0.5) & (own[1] >= 0.5)) < 1
    assert 0.9 <= np.mean((chance[0] <= aucs) & (aucs <= chance[1])) < 1


def test_a_perfect_score_on_a_handful_of_prompts_is_no_grounds():
    labels = KINDS[:10] % 2
    gap = found(planted.with_signal(speaker(), labels), labels)
    assert gap.auc["probe"][-1] == gap.auc["logit_lens"][-1] == 1
    assert layers_of(gap) == (None, None, None)
    assert any(note.startswith("There are too few prompts") for note in gap.notes)


@pytest.mark.parametrize("readout", [None, ("b", "a")])
def test_a_model_that_always_gives_one_answer_has_no_readable_or_decided_layer(readout):
    trace = planted.with_signal(speaker(), KINDS % 2, shown=(0, 0, 0, 3, 3))
    trace.states[:, :, 0] += 9
    gap = found(trace, KINDS % 2 == 1, readout=readout)
    assert gap.auc["logit_lens"][-1] > 0.9
    assert layers_of(gap) == (1, None, None) and gap.layers["decided"] == NONE
    assert says_first(gap, "One answer always wins") and gap.agreement.value == 0.5


@pytest.mark.parametrize(
    ("mark", "opening"), [(" xyz", "The words alone"), (" " * 40, "Length alone")]
)
def test_a_label_that_the_text_gives_away_is_said_first(mark, opening):
    trace = planted.with_signal(speaker(), KINDS % 2)
    prompts = tuple(text + mark * (i % 2) for i, text in enumerate(trace.prompts))
    gap = found(replace(trace, prompts=prompts), KINDS % 2)
    assert says_first(gap, opening) and gap.recoverable_layer == 1


def test_words_that_change_sides_between_folds_are_said_first():
    trace = planted.with_signal(speaker(), KINDS % 2)
    words = tiny.prompts("abcdefghijklmnopqrstuvwxyz", 60)
    prompts = tuple(words[(i + 1) // 2 % 60] + f" {i}" for i in range(120))
    gap = found(replace(trace, prompts=prompts), KINDS % 2)
    assert says_first(gap, "The words mislead")


def test_a_learned_read_out_gives_the_named_ones_layer_or_none():
    """Tokens that are common early, and lean a little at the end, hide the answers."""
    labels = KINDS % 2
    trace = planted.with_signal(speaker(), labels, shown=(0, 6, 6, 6, 6))
    trace.states[:, :3, 2:4] += 14
    trace.states[np.arange(120), 3:, labels + 2] += 5
    named, learned = found(trace, labels, readout=("b", "a")), found(trace, labels)
    assert learned.readout_tokens == {"negative": ["a", "c"], "positive": ["b", "d"]}
    assert (named.readable_layer, learned.readable_layer, learned.gap) == (1, None, None)
    assert says_first(learned, "The read-out is in doubt")


def test_on_a_real_model_the_default_read_out_gives_no_other_layer_than_the_answers(smollm):
    """Its likeliest tokens are " Positive" and " The", which shows the decision far later."""
    words = {"great lovely superb fine charming": True, "awful dull poor bad boring": False}
    rows = [
        (f"Review: The {thing} was {word}.\nSentiment (positive or negative):", label)
        for some, label in words.items()
        for word in some.split()
        for thing in ("film", "meal", "hotel", "book")
    ]
    prompts, labels = zip(*rows, strict=True)
    gap = el.decision_gap(smollm, smollm.trace(prompts, chat=False), labels, lenses=[])
    assert gap.auc["logit_lens"][-1] > 0.9 and gap.readable_layer is None
    assert gap.notes[0].startswith("The read-out is in doubt")


def test_answers_that_begin_alike_give_no_readable_layer():
    trace = planted.with_signal(speaker(), KINDS)
    gap = found(trace, KINDS, readout=dict(enumerate(["ant", "bee", "cow", "cat"])))
    assert layers_of(gap) == (1, None, None)
    assert says_first(gap, "The read-out is in doubt") and "'c'" in gap.notes[0]


def test_the_figure_alone_has_the_model_the_count_and_every_layer_with_its_interval():
    model = replace(speaker().identity, name="some/model")
    figure = replace(four_way(), provenance=replace(four_way().provenance, model=model)).figure()
    assert figure.layout.title.text.startswith("some/model. 120 prompts, 4 classes.")
    names = {trace.name for trace in figure.data} | {a.text for a in figure.layout.annotations}
    assert {
        "Recoverable 1 [1, 1]",
        "Decided 2 [2, 2]",
        "Readable 3 [3, 3]",
        "gap 2 [2, 2]",
    } <= names


def test_a_comparison_pairs_the_prompts_that_runs_share_in_any_order():
    labels, weak = KINDS % 2, [0, 1, 1, 1, 1]
    base = planted.with_signal(speaker(), labels, weak, weak)
    shown = base.states.clone()
    shown[np.arange(120), 1:, labels] += 0.3
    backwards = replace(base, states=shown).select(range(119, -1, -1))
    others = replace(backwards, prompts=tuple(tiny.clean(120, 9)))
    runs = {
        "base": found(base, labels, readout=("b", "a")),
        "same": found(base, labels, readout=("b", "a")),
        "better": found(backwards, labels[::-1], readout=("b", "a")),
        "others": found(others, labels[::-1], readout=("b", "a")),
    }
    same, paired, unpaired = el.compare(runs).differences[:3]
    assert [each.shared_prompts for each in (same, paired, unpaired)] == [120, 120, 0]
    assert (same.mean_difference.low, same.mean_difference.high) == (0, 0)
    close, wide = (each.mean_auc["logit_lens"] for each in (paired, unpaired))
    means = [np.mean(runs[name].auc["logit_lens"]) for name in ("base", "better")]
    assert close.value == wide.value == pytest.approx(means[1] - means[0])
    assert close.high - close.low < 0.8 * (wide.high - wide.low)


def test_runs_whose_groups_cut_across_one_another_are_not_paired():
    labels, weak = KINDS % 2, [0, 1, 1, 1, 1]
    trace, rows = planted.with_signal(speaker(), labels, weak, weak), np.arange(120)
    groupings = {"across": rows // 10, "down": rows // 2 % 5}
    runs = {k: found(trace, labels, readout=("b", "a"), groups=v) for k, v in groupings.items()}
    compared = el.compare(runs)
    [difference] = compared.differences
    assert not difference.paired and "not paired" in compared.notes[-1]
    assert difference.mean_auc["probe"].low < difference.mean_auc["probe"].high


def test_models_of_different_depths_meet_at_relative_depth():
    deep = el.decision_gap(planted.model(), planted.trace(), LABELS, lenses=[])
    compared = el.compare({"shallow": four_way(), "deep": deep})
    [difference] = compared.differences
    assert difference.depth["recoverable"].value == pytest.approx(RECOVERABLE / DEPTH - 1 / 4)
    assert len(difference.auc["probe"]) == len(compared.depths) == DEPTH + 1
    for chart in figures.charts_of(compared):
        assert {(min(trace.x), max(trace.x)) for trace in chart.figure.data} == {(0, 1)}


def test_layers_side_by_side_give_what_one_thread_does(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    trace, curves = tiny.model().trace([*tiny.clean(30), *tiny.harmful(30)]), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        gap = el.decision_gap(tiny.model(), trace, [i % 3 == 0 for i in range(60)])
        curves.append([gap.auc[name] for name in ("probe", "tuned_lens", "endpoint_lens")])
        with ThreadPoolExecutor(1) as later:
            assert (
                later.submit(torch.get_num_threads).result() == torch.get_num_threads() == threads
            )
    assert np.allclose(*curves, atol=0.02)
