import re
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from scipy.special import rel_entr

import endlens as el
from endlens.lenses import corpus, tuned

TEXTS, HELD_OUT = tiny.prompts("abcdefgh", 300), tiny.prompts("abcdefgh", 30, seed=1)


def planted(function, count=1500):
    """A trace whose endpoint is a known function of its state at layer 1."""
    states = torch.randn(count, 5, 32, generator=torch.Generator().manual_seed(0)) + 3
    states[:, -1] = function(states[:, 1])
    trace = tiny.model().trace(["a"]).select([0] * count)
    return replace(trace, states=states)


@pytest.mark.parametrize("sample_bytes", [1 << 30, 1], ids=["in memory", "streamed"])
def test_least_squares_recovers_an_affine_map(monkeypatch, sample_bytes):
    monkeypatch.setattr(corpus, "SAMPLE_BYTES", sample_bytes)
    matrix, noise = torch.randn(32, 32), torch.randn(6000, 32)
    trace = planted(lambda h: h @ matrix + 7 + noise, 6000)
    lens, new = el.TunedLens.fit(tiny.model(), trace, steps=0), torch.randn(200, 32) + 3
    # The 256 rows that fit in the streamed sample would alone leave an error of 0.38.
    assert (lens(new, layer=1) - (new @ matrix + 7)).std() < 0.12


def test_whitening_finds_the_leading_components_by_the_seed_alone():
    trace = planted(lambda h: h)
    signal = trace.states[:, 0, :4] @ (trace.states[:4, 2] - 3)
    trace.states[:, 1] = signal + 0.01 * trace.states[:, 1]

    def whitening(seed):
        return corpus.Corpus(trace.states.split(1), trace.model, "cpu", seed).whitening(1, 4)

    torch_state, numpy_state = torch.get_rng_state(), repr(np.random.get_state())
    first, again = whitening(0), whitening(0)
    assert torch.get_rng_state().equal(torch_state)
    assert repr(np.random.get_state()) == numpy_state
    assert first.matrix.equal(again.matrix)
    assert not first.matrix.equal(whitening(1).matrix)
    assert torch.allclose(first(trace.at(1)).T.cov(), torch.eye(4), atol=0.15)


def test_the_endpoint_lens_learns_what_no_affine_map_can():
    trace = planted(lambda h: (h - 3).abs())
    fitted, new = trace.select(range(1300)), trace.select(range(1300, 1500))
    lenses = el.EndpointLens.fit(fitted), el.TunedLens.fit(tiny.model(), fitted, steps=0)
    curved, affine = (lens.evaluate(tiny.model(), new).endpoint_error for lens in lenses)
    assert curved[1] < affine[1] / 2
    assert curved[2] < affine[2] * 1.03  # layer 2 holds only noise, so it must stop early


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_training_on_kl_improves_on_least_squares_and_on_the_logit_lens(family):
    model = tiny.model(family)
    lenses = el.TunedLens.fit(model, TEXTS), el.TunedLens.fit(model, TEXTS, steps=0), el.LogitLens()
    trained, start, logit = (np.array(lens.evaluate(model, HELD_OUT).kl) for lens in lenses)
    assert (trained[:-1] < logit[:-1]).all()
    assert trained.sum() < start.sum()
    assert trained[-1] == 0


def test_evaluation_equals_a_direct_computation():
    model = tiny.model()
    trace = model.trace(HELD_OUT, positions="all", chat=False)
    final, read = (model.unembed(trace.at(layer)).softmax(-1).numpy() for layer in (4, 2))
    quality = el.LogitLens().evaluate(model, HELD_OUT)
    assert quality.positions == len(trace.states)
    assert quality.kl[2] == pytest.approx(rel_entr(final, read).sum(axis=1).mean(), rel=1e-3)
    assert quality.top1[2] == pytest.approx((final.argmax(1) == read.argmax(1)).mean())


def test_the_model_runs_over_the_text_once_even_past_its_context():
    model, seen = tiny.model(), []
    text = " ".join(tiny.prompts("abcdefghijklmnop", 250))
    embedding = model.hf_model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, args, __: seen.append(args[0].numel())):
        el.TunedLens.fit(model, [text], steps=2)
    assert model.context_length < 0.99 * len(text) < sum(seen) <= len(text)


@pytest.mark.parametrize("kind", [el.LogitLens, el.TunedLens, el.EndpointLens])
def test_lenses_fit_save_and_load_alike(kind, tmp_path):
    model = tiny.model()
    lens = kind.fit(model, TEXTS[:40], chat=True)
    lens.save(tmp_path / "lens")
    states = model.trace(HELD_OUT).states
    for loaded in (kind.load(tmp_path / "lens"), el.load_lens(tmp_path / "lens")):
        assert type(loaded) is kind
        assert torch.equal(loaded(states[:, 2].double(), layer=2), lens(states[:, 2], layer=2))
    assert torch.equal(lens(states[:, 4], layer=4), states[:, 4])


def test_a_lens_from_another_model_is_an_error():
    lens = el.TunedLens.fit(tiny.model(), TEXTS[:20], steps=0)
    hf = tiny.network()
    hf.model.layers[1].mlp.up_proj.weight.data[3] *= 1.1
    with pytest.raises(el.ArtifactError, match="block 2 differ"):
        el.inspect(el.Model(hf, tiny.tokenizer()), "a", [lens])
    with pytest.raises(el.ArtifactError, match="width"):
        lens(torch.zeros(3, 64), layer=1)


def test_inspect_finds_where_the_answer_settles(gpt2):
    result = el.inspect(gpt2, "The Eiffel Tower is in the city of")
    ids = gpt2.tokenizer(result.prompt)["input_ids"]
    with torch.no_grad():
        states = tiny.plain_pass(gpt2.hf_model, ids)[0][-1]
        tops = gpt2.hf_model.lm_head(gpt2.hf_model.transformer.ln_f(states)).argmax(-1).tolist()
    view = result.lenses["logit"]
    assert [guesses[0].token for guesses in view.top] == [gpt2.tokenizer.decode(t) for t in tops]
    assert set(tops[view.settles_at :]) == {tops[-1]} != {tops[view.settles_at - 1]}
    assert result.chord[-1] == 0


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_fitting_works_where_gradients_are_switched_off(mode):
    model = tiny.model()
    outside = el.TunedLens.fit(model, TEXTS[:40], steps=2).tensors["1.weight"]
    with mode():
        assert el.TunedLens.fit(model, TEXTS[:40], steps=2).tensors["1.weight"].equal(outside)
        el.EndpointLens.fit(model, TEXTS[:40])
        tiny.detector(model)


def test_inspect_reads_a_prompt_alike_in_python_and_in_the_command(run, tiny_folder):
    model = el.Model.load(tiny_folder, dtype="float32")
    for flags, options in (((), {}), (("--chat",), {"chat": True})):
        out = run("inspect", "abc", "--model", tiny_folder, "--dtype", "float32", *flags)[1]
        chords = el.inspect(model, "abc", **options).chord
        assert re.findall(r"(?m)^\d +[a-z]* +(\d+\.\d)", out) == [f"{x:.1f}" for x in chords]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gptj", "cohere"])
def test_a_16_bit_model_unembeds_in_float32(family):
    narrow = tiny.network(family).bfloat16()
    model = el.Model(narrow, tiny.tokenizer())
    wide = el.Model(tiny.network(family).bfloat16().float(), tiny.tokenizer())
    states = model.trace(HELD_OUT).endpoints
    assert torch.allclose(model.unembed(states), wide.unembed(states), atol=2e-3)
    assert torch.allclose(
        model.unembed(states, [7, 3]), model.unembed(states)[:, [7, 3]], atol=1e-5
    )
    assert {each.dtype for each in narrow.parameters()} == {torch.bfloat16}


def test_a_sample_of_the_vocabulary_trains_nearly_as_well_as_all_of_it(monkeypatch):
    model = el.Model(tiny.network(vocab_size=4000), tiny.tokenizer())

    def kl(steps, by_probability=0, at_random=4000):
        monkeypatch.setattr(tuned, "_BY_PROBABILITY", by_probability)
        monkeypatch.setattr(tuned, "_AT_RANDOM", at_random)
        return sum(el.TunedLens.fit(model, TEXTS, steps=steps).evaluate(model, HELD_OUT).kl)

    start = kl(0)
    assert start - kl(16, 800, 100) > 0.8 * (start - kl(16)) > 0
