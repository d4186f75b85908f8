from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import tiny
import torch
from sklearn.metrics import pairwise_distances

import endlens as el

RECOVERABLE, READABLE, DEPTH = 3, 6, 7
PROMPTS = [f"{'!' * (i % 2)}{text}" for i, text in enumerate(tiny.prompts("abcdefgh", 160))]
LABELS = [prompt.startswith("!") for prompt in PROMPTS]


@cache
def planted_model():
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
def planted_trace():
    # Raw text, so that the last token varies and the states are noisy.
    return planted_model().trace(PROMPTS, chat=False)


@pytest.mark.parametrize("readout", [None, (["y"], ["n"])])
def test_a_planted_decision_is_found_at_its_layers(readout):
    gap = el.decision_gap(planted_model(), planted_trace(), LABELS, readout=readout)
    assert (gap.recoverable_layer, gap.decided_layer) == (RECOVERABLE, RECOVERABLE)
    assert (gap.readable_layer, gap.gap) == (READABLE, READABLE - RECOVERABLE)
    assert gap.gaps["logit_lens"].low > 0
    assert gap.layers["tuned_lens"].value == gap.layers["endpoint_lens"].value == RECOVERABLE
    assert gap.flip_rate == [0] * RECOVERABLE + [1] * (DEPTH + 1 - RECOVERABLE)
    assert np.mean(gap.auc["shuffled"]) == pytest.approx(0.5, abs=0.1)
    assert gap.readout_tokens == {"positive": ["y"], "negative": ["n"]}
    assert gap.baselines["tfidf"].low > 0.5


def test_labels_can_come_from_the_reply_and_unsettled_ones_are_dropped(monkeypatch):
    monkeypatch.setattr("endlens.analysis.decision.REPLY_TOKENS", 1)
    model, trace = planted_model(), planted_trace()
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
    gap = el.decision_gap(planted_model(), planted_trace(), decided, within=LABELS, lenses=[])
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
        (["yes"] * 160, {}, "True, False or None"),
        ([None] * 160, {}, "No label is settled"),
        (LABELS, {"readout": (["yes"], ["n"])}, "not one token"),
    ],
)
def test_bad_labels_are_explained(labels, options, message):
    with pytest.raises(el.InputError, match=message):
        el.decision_gap(planted_model(), planted_trace(), labels, **options)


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


def test_umap_lays_out_every_state_and_leaves_the_threads_alone(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    paths = np.array(el.trajectories(tiny.model().trace(tiny.clean(8))).umap)
    assert torch.get_num_threads() == 1
    assert paths.shape == (8, 5, 3)
    assert np.isfinite(paths).all()
