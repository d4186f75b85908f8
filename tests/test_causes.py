"""Patching maps, steps along a direction, and what inspect adds to them."""

from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from scipy.stats import entropy
from test_families import DEVICES
from tiny import plain_pass

import endlens as el
from endlens import figures, report

SOURCE, TARGET = "in ab.cd", "in Xb.Yd"


def part(output):
    return output[0] if isinstance(output, tuple) else output


def hooked(hf, ids, module, edit, before=False):
    """The last logits, with `edit` called on a module's vectors as [token, width]."""

    def hook(_, args, output=None):
        vectors = args[0] if before else part(output)
        edit(vectors.view(-1, vectors.shape[-1]))

    with (module.register_forward_pre_hook if before else module.register_forward_hook)(hook):
        return plain_pass(hf, ids)[1][-1]


def plain_map(model, site, source, target, answers):
    hf, blocks = model.hf_model, model._engine.original.anatomy.blocks
    modules = [getattr(block, "module" if site == "stream" else site) for block in blocks]

    def margin(logits):
        return float(logits[answers[0]] - logits[answers[1]])

    high, low = (margin(plain_pass(hf, ids)[1][-1]) for ids in (source, target))
    effects = np.zeros((len(blocks) + 1, len(source)))
    for layer in range(site != "stream", len(blocks) + 1):
        module, given = modules[max(layer - 1, 0)], []
        hooked(
            hf, source, module, lambda vectors, kept=given: kept.append(vectors.clone()), not layer
        )
        for at in range(2, len(source)):

            def edit(vectors, at=at, given=given):
                vectors[at] = given[0][at]

            effects[layer, at] = (margin(hooked(hf, target, module, edit, not layer)) - low) / (
                high - low
            )
    return effects


KINDS = "llama qwen3_5_text qwen3_moe gemma2 gpt2 gptj gpt_neox gpt_oss bloom lfm2 mamba olmo2"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", KINDS.split())
def test_the_map_equals_the_same_patches_under_plain_hooks(family, device):
    model = el.Model(tiny.network(family).to(device), tiny.tokenizer())
    found = el.patching_map(model, [(SOURCE, TARGET)], (5, 9))
    ids = [model.tokenizer.encode(each) for each in (SOURCE, TARGET)]
    assert (
        list(found.effect) == ["stream", "mixer", "mlp"][: 1 if family in ("bloom", "mamba") else 3]
    )
    for site, effects in found.effect.items():
        assert np.allclose(effects, plain_map(model, site, *ids, (5, 9)), atol=2e-4)


def test_prefixes_and_early_blocks_are_computed_once_and_long_patches_go_in_chunks():
    model, prefix = el.Model(tiny.network(), tiny.tokenizer()), "abc" * 40
    pair, first_mlp = (prefix + SOURCE, prefix + TARGET), model._engine.twin.anatomy.blocks[0].mlp
    assert model._engine.can_skip_blocks
    counts = []
    with first_mlp.register_forward_hook(lambda _, args, __: counts.append(args[0].shape[1])):
        whole = el.patching_map(model, [pair], (5, 9))
    assert sum(counts) <= 3 * len(pair[0]) + 3 * 15  # the three sites that block 1 must run for
    scheduler = model._engine.scheduler
    scheduler.limits = replace(scheduler.limits, step_tokens=3)
    for site, effects in el.patching_map(model, [pair], (5, 9)).effect.items():
        assert np.allclose(effects, whole.effect[site], atol=2e-4)


def test_a_planted_read_shows_at_its_token_layer_and_sublayer():
    pairs = [(f"a!{text}", f"ab{text}") for text in ("cd", "dc", "cc", "ddd", "cdc")]
    found = el.patching_map(planted.model(), pairs, ("y", "n"))
    mixer, stream = (np.array(found.effect[site]) for site in ("mixer", "stream"))
    assert np.argwhere(mixer > 0.5).tolist() == [[planted.RECOVERABLE, 4]]
    assert (stream[:, -1] > 0.5).tolist() == [n >= planted.RECOVERABLE for n in range(8)]
    assert found.effect_interval["mixer"][planted.RECOVERABLE].low[-1] > 0.5
    assert "most effect at layer 3" in report.page(found)


@pytest.mark.parametrize(
    ("pairs", "answers", "message"),
    [
        ([("ab", "abc")], None, "2 and 3 tokens"),
        ([("ab", "ab")], None, "are the same"),
        (["ab", "cd"], None, "source, target"),
        ([("ab", "cd")], ("xa", "xb"), "begin with"),
        ([("ab", "cd")], (1, 9999), "not tokens"),
        ([("ab", "cd")], "xy", "answers takes"),
    ],
)
def test_bad_pairs_are_explained(pairs, answers, message):
    with pytest.raises(el.InputError, match=message):
        el.patching_map(tiny.model(), pairs, answers)


def probe_of(model, layer=2):
    weight = torch.randn(32, generator=torch.Generator().manual_seed(1))
    return el.Probe(model.identity, layer, ["x", "y"], weight, torch.tensor(0.5))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "bloom"])
def test_steps_along_a_direction_equal_a_plain_hook(family):
    model, prompts = tiny.model(family), tiny.PROMPTS[:3]
    probe, hf = probe_of(model), model.hf_model
    x, y = (model.tokenizer.encode(each)[0] for each in "xy")
    found = el.direction_response(model, probe, prompts, {"x": x, "y": y}, steps=[0, 4], random=2)
    changes = []
    for ids in (tiny.ids_of(model.tokenizer, prompt) for prompt in prompts):
        step = 4 * probe.weight / probe.weight.square().sum()
        moved = hooked(hf, ids, tiny.blocks_of(hf)[1], lambda h, step=step: h[-1].add_(step))
        change = moved - plain_pass(hf, ids)[1][-1]
        changes.append(float(change[y] - change[x]))
    assert found.along_probe == pytest.approx([0, np.mean(changes)], abs=1e-4)
    assert np.shape(found.along_random) == (2, 2) and found.along_random[0][1] != 0


@pytest.mark.parametrize("chat", [True, False])
def test_a_saved_probe_is_asked_as_its_decision_was(chat, tmp_path):
    model, prompts = tiny.model(), [*tiny.prompts("ab", 20), *tiny.prompts("XY", 20)]
    answers = {False: "p", True: "q"}
    trace = model.trace(prompts, chat=chat)
    found = el.decision_gap(model, trace, [False] * 20 + [True] * 20, readout=answers, lenses=[])
    found.save(tmp_path / "found.json")
    el.load_result(tmp_path / "found.json").probe(2).save(tmp_path / "probe.safetensors")
    probe = el.Probe.load(tmp_path / "probe.safetensors")
    default, same, other = (
        el.direction_response(model, probe, prompts[:2], *readout, chat=form).along_probe
        for readout, form in (([], None), ([answers], chat), ([answers], not chat))
    )
    assert default == pytest.approx(same) and default != pytest.approx(other)
    seen = el.inspect(model, "abc", probe=probe, reply_tokens=0)
    assert seen.tokens == el.inspect(model, "abc", chat=chat).tokens


def test_inspect_colours_its_map_and_scores_a_reply():
    model, probe = tiny.model(), probe_of(tiny.model())
    seen = el.inspect(model, "abc", token="q", probe=probe, reply_tokens=4)
    ids = model.tokenizer.encode("abc")
    states = plain_pass(model.hf_model, [*ids, *tiny.plain_reply(model.hf_model, ids, 4)])[0]
    chances = model.unembed(states[:3]).softmax(-1).transpose(0, 1).double().numpy()
    measures = seen.lenses["logit"].measures
    assert np.allclose(measures["entropy"], entropy(chances, axis=-1), atol=1e-4)
    assert np.allclose(measures["kl"], entropy(chances[-1:], chances, axis=-1), atol=1e-3)
    ranks = (-chances).argsort().argsort()[..., model.tokenizer.encode("q")[0]] + 1
    assert measures["rank"] == ranks.tolist() and seen.colour == "rank"
    assert np.allclose(seen.figure().data[0].z, np.log10(ranks))
    assert np.allclose(replace(seen, colour="kl").figure().data[0].z, measures["kl"])
    assert np.allclose(seen.probe.scores[0], states[:, 2] @ probe.weight + 0.5, atol=1e-3)
    assert figures.charts_of(seen)[-1].name == "probe" and seen.probe.reply_start == 3


def test_the_commands(tiny_folder, tmp_path, run):
    probe_of(el.Model.load(tiny_folder)).save(probe := tmp_path / "probe.safetensors")
    words = ["--model", tiny_folder, "--answers", "x,y", "--out", tmp_path / "map"]
    code, shown, _ = run("patch", SOURCE, TARGET, *words)
    assert code == 0 and "MLP's output" in shown
    assert el.load_result(tmp_path / "map").positions == list(range(-8, 0))
    assert run("patch", SOURCE, *words)[0] == 2
    file = tiny.write_lines(tmp_path / "p.txt", tiny.clean(3))
    words = ["nudge", file, "--probe", probe, "--toward", "X", "--out", tmp_path / "n"]
    code, _, said = run(*words)
    assert code == 2 and "does not answer with the classes' names" in said
    assert run(*words, "--answers", "x,y")[0] == 0
    response = el.load_result(tmp_path / "n")
    assert (response.toward, response.slope_interval) == ("x", None)
    page = tmp_path / "page.html"
    code, shown, _ = run("inspect", "abc", "--probe", probe, "--colour", "entropy", "--html", page)
    assert code == 0 and "score of y" in shown and "What a probe reads" in page.read_text("utf-8")
