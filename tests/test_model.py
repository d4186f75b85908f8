import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from conftest import SMOLLM
from peft import LoraConfig, get_peft_model
from tiny import PROMPTS, ids_of, plain_pass, relative_error

import endlens as el


def endpoints_of(hf, tokenizer):
    return torch.stack([plain_pass(hf, ids_of(tokenizer, p))[0][-1, -1] for p in PROMPTS])


def hooks_on(hf):
    return [h for m in hf.modules() for h in (*m._forward_hooks, *m._forward_pre_hooks)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_in_training_mode_is_read_as_in_eval_and_left_as_it_was(side):
    hf, tokenizer = tiny.network("gpt2", resid_pdrop=0.5), tiny.tokenizer()
    tokenizer.padding_side = side
    expected = endpoints_of(hf, tokenizer)
    weights = {name: value.clone() for name, value in hf.state_dict().items()}
    hf.train().transformer.h[0].eval()
    modes = [module.training for module in hf.modules()]

    model = el.Model(hf, tokenizer)
    assert relative_error(model.trace(PROMPTS).endpoints, expected) < 1e-4
    model.generate(PROMPTS, 2)
    model.attention_rows("a", 1)
    el.TunedLens.fit(model, tiny.clean(30), steps=2)

    assert [module.training for module in hf.modules()] == modes
    assert hooks_on(hf) == []
    assert hf.config._attn_implementation == "sdpa"
    assert hf.lm_head.weight is hf.transformer.wte.weight
    assert all(torch.equal(value, weights[name]) for name, value in hf.state_dict().items())
    assert all(p.grad is None and p.requires_grad for p in hf.parameters())


def test_logits_that_the_head_does_not_explain_are_refused():
    hf = tiny.network()
    hf.register_forward_hook(lambda _, __, out: setattr(out, "logits", out.logits.roll(2, -1)))
    with pytest.raises(el.ModelError, match="the final norm or the head"):
        el.Model(hf, tiny.tokenizer())


def test_a_model_that_sees_later_tokens_is_refused():
    hf = tiny.network()
    hf.model.layers[2].self_attn.is_causal = False
    with pytest.raises(el.ModelError, match="states at layer 3 differ"):
        el.Model(hf, tiny.tokenizer())


def test_a_model_that_ignores_position_ids_is_still_read_exactly():
    hf, tokenizer = tiny.network(), tiny.tokenizer()
    hf.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, __: ((args[0], torch.arange(args[0].shape[1])[None]), {}), with_kwargs=True
    )
    states = el.Model(hf, tokenizer).trace(PROMPTS).endpoints
    assert relative_error(states, endpoints_of(hf, tokenizer)) < 1e-4


def test_a_layout_names_what_structure_does_not_show():
    hf = tiny.network()

    class Squashed(type(hf.model.layers[0])):  # its output is no longer a sum of its children's
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).tanh()

    for block in hf.model.layers:
        block.__class__ = Squashed
    with pytest.raises(el.ModelError, match=r"Layout\(mid"):
        el.Model(hf, tiny.tokenizer()).trace(PROMPTS, sublayers=True)
    layout = el.Layout("model.layers", "post_attention_layernorm", ("model.norm", "lm_head"))
    mid = el.Model(hf, tiny.tokenizer(), layout=layout).trace(PROMPTS, sublayers=True).mid
    assert relative_error(mid[:, 0], tiny.model().trace(PROMPTS, sublayers=True).mid[:, 0]) < 1e-4
    with pytest.raises(el.ModelError, match="differs from the model's own logits"):
        el.Model(hf, tiny.tokenizer(), layout=el.Layout(head=("lm_head",)))


def test_an_adapter_acts_in_memory_and_from_its_folder(tmp_path):
    base = el.Model.load(tiny.save(tmp_path / "base"), dtype="float32", device="cpu")
    plain = base.trace(PROMPTS)
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(base.hf_model, config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    expected = endpoints_of(adapted, base.tokenizer)
    assert relative_error(plain.endpoints, expected) > 0.01
    loaded = el.Model.load(tmp_path / "adapter", dtype="float32", device="cpu")
    for model in (el.Model(adapted, base.tokenizer), loaded):
        assert relative_error(model.trace(PROMPTS).endpoints, expected) < 1e-4
        assert model.identity.weights != plain.model.weights


@pytest.mark.parametrize("other", ["disk", *(["cuda:0"] if torch.cuda.is_available() else [])])
def test_a_model_spread_over_devices(tmp_path, other):
    places = {f"model.layers.{i}": other if i % 2 else "cpu" for i in range(4)}
    places |= {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu"}
    places |= {"model.norm": other, "lm_head": other}
    model = el.Model.load(tiny.save(tmp_path), dtype="float32", device_map=places)
    trace, expected = (m.trace(PROMPTS, sublayers=True) for m in (model, tiny.model()))
    assert relative_error(trace.states, expected.states) < 1e-4
    assert relative_error(trace.mid, expected.mid) < 1e-4
    assert model.generate(PROMPTS, 4) == tiny.model().generate(PROMPTS, 4)
    assert model.identity.weights == expected.model.weights


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text", "gemma3_text", "gpt2"])
def test_loading_from_a_folder_whole_or_just_the_first_blocks(tmp_path, family):
    expected = tiny.model(family).trace(PROMPTS)
    for blocks in (None, 2):
        model = el.Model.load(tiny.save(tmp_path, family), dtype="float32", blocks=blocks)
        assert (
            relative_error(model.trace(PROMPTS).states, expected.states[:, : model.depth + 1])
            < 1e-4
        )
        assert model.identity.weights == expected.model.weights[: (blocks or 4) + 1]


def test_a_pinned_revision_is_recorded_and_the_dtype_does_not_change_the_weights_digest(smollm):
    pinned = el.Model.load(SMOLLM, revision=smollm.identity.revision, dtype="bfloat16")
    assert len(pinned.identity.revision) == 40
    assert (pinned.identity.dtype, pinned.identity.weights) == ("bfloat16", smollm.identity.weights)


def test_remote_code_runs_only_when_asked(tmp_path):
    config_file, sign = tiny.save(tmp_path) / "config.json", tmp_path / "ran"
    config = json.loads(config_file.read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    config_file.write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(sign)!r}, 'w')")
    with pytest.raises(el.ModelError, match="--trust-remote-code"):
        el.Model.load(tmp_path)
    assert not sign.exists()


def test_states_that_are_not_finite_are_an_error():
    model = el.Model(tiny.network(), tiny.tokenizer())
    model.hf_model.model.embed_tokens.weight.data[model.encoder.split("q")[0]] = torch.inf
    with pytest.raises(el.ModelError, match="not finite"):
        model.trace(["q"])


def test_unembed_takes_any_float_dtype_and_shape():
    model = tiny.model()
    states = model.trace(PROMPTS).states
    assert torch.equal(model.unembed(states.double()), model.unembed(states))
    assert model.unembed(states.bfloat16()).shape == (len(PROMPTS), 5, 272)


def test_the_models_repetition_penalty_is_part_of_its_greedy_reply():
    hf, tokenizer = tiny.network(), tiny.tokenizer()
    hf.generation_config.repetition_penalty = 1.7
    ids = torch.tensor([ids_of(tokenizer, PROMPTS[0])])
    expected = hf.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
    reply = el.Model(hf, tokenizer).generate(PROMPTS, 12)[0]
    assert reply == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply != tiny.model().generate(PROMPTS, 12)[0]


def test_attention_equals_the_models_own_weights():
    hf = tiny.network()
    hf.set_attn_implementation("eager")
    ids = torch.tensor([ids_of(tiny.tokenizer(), "abc")])
    expected = hf(ids, output_attentions=True).attentions[1][0, :, -1].mean(dim=0)
    assert torch.allclose(tiny.model().attention_rows("abc", 1)[2][0], expected, atol=1e-5)


def test_threads_do_not_disturb_each_other():
    model = tiny.model()
    expected = model.trace(PROMPTS).endpoints

    def work(i):
        if i % 2:
            return model.trace(PROMPTS).endpoints
        return el.Model(model.hf_model, tiny.tokenizer()).trace(PROMPTS).endpoints

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(work, range(8)))
