import pytest
import tiny
import torch
from tiny import PROMPTS, ids_of, plain_pass, plain_reply, relative_error

import endlens as el

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
DEVICES += ["mps"] if torch.backends.mps.is_available() else []


def assert_exact(model, encode):
    hf, tok = model.hf_model, model.tokenizer
    trace = model.trace(PROMPTS, sublayers=True)
    replies, followed = model.generate(PROMPTS, max_new_tokens=6), []
    for i, prompt in enumerate(PROMPTS):
        states, logits = plain_pass(hf, encode(prompt))
        assert relative_error(trace.states[i], states[-1]) < 1e-4
        assert relative_error(model.unembed(trace.states[i, -1]), logits[-1]) < 1e-4
        assert (
            relative_error(model.unembed(trace.states[i, -1], [9, 3, 70]), logits[-1, [9, 3, 70]])
            < 1e-3
        )
        expected = plain_reply(hf, encode(prompt), 6)
        followed.append([*encode(prompt), *expected])
        assert replies[i] == tok.decode(expected, skip_special_tokens=True)
    whole, texts = model.trace_and_generate(PROMPTS, 6, positions="reply")
    assert texts == replies
    for i, ids in enumerate(followed):
        first, states = len(encode(PROMPTS[i])) - 1, plain_pass(hf, ids)[0]
        if first < 48 < len(ids):  # past LongRoPE's switch, earlier tokens' states change too
            states[:48] = plain_pass(hf, ids[:48])[0]
        assert whole.lengths[i] == len(ids) - first
        assert relative_error(whole.select([i]).states, states[first:]) < 1e-4
    chords = el.chords(trace)
    first_chord = (trace.states[:, 0] - trace.states[:, -1]).norm(dim=-1).mean()
    assert chords.total.mixer + chords.total.mlp == pytest.approx(float(first_chord), rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_is_exact(family, device):
    model = el.Model(tiny.network(family).to(device), tiny.tokenizer())
    assert_exact(model, lambda prompt: ids_of(model.tokenizer, prompt))


def test_real_gpt2_is_exact(gpt2):
    assert_exact(gpt2, lambda prompt: gpt2.tokenizer(prompt)["input_ids"])


def test_real_smollm_is_exact(smollm):
    assert_exact(smollm, lambda prompt: ids_of(smollm.tokenizer, prompt))


def step_of(hf, ids, module):
    outputs = []
    handle = module.register_forward_hook(lambda _, __, out: outputs.append(out))
    states = plain_pass(hf, ids)[0][-1]
    handle.remove()
    return states, (outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0])[0, -1]


@pytest.mark.parametrize(
    ("family", "added", "multiplier", "parallel"),
    [
        ("llama", "self_attn", 1, False),
        ("qwen3_5", "linear_attn", 1, False),
        ("qwen3_moe", "self_attn", 1, False),
        ("gemma2", "post_attention_layernorm", 1, False),
        ("gemma3_text", "post_attention_layernorm", 1, False),
        ("olmo2", "post_attention_layernorm", 1, False),
        ("granite", "self_attn", 0.3, False),
        ("gpt2", "attn", 1, False),
        ("opt", "self_attn", 1, False),
        ("gpt_neox", "attention", 1, True),
        ("cohere", "self_attn", 1, True),
        ("falcon", "self_attention", 1, True),
    ],
)
def test_midpoint_is_the_stream_itself(family, added, multiplier, parallel):
    model = tiny.model(family)
    trace = model.trace(PROMPTS, sublayers=True)
    ids = ids_of(model.tokenizer, PROMPTS[1])
    states, step = step_of(model.hf_model, ids, getattr(tiny.blocks_of(model.hf_model)[2], added))
    assert relative_error(trace.mid[1, 2], states[2] + multiplier * step) < 1e-4
    assert trace.parallel_blocks is parallel


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text"])
def test_recurrent_mixers_are_told_apart(family):
    assert tiny.model(family).trace(["a"]).mixers == ("recurrent",) * 3 + ("softmax",)
    assert list(tiny.model(family).attention_rows("a", 1)) == [4]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "mistral", "bloom"])
def test_every_position_and_the_end_of_the_users_text(family):
    model = tiny.model(family)
    every = model.trace(PROMPTS, positions="all", layers=[1, 3])
    user = model.trace(PROMPTS, positions="user")
    for i, prompt in enumerate(PROMPTS):
        ids = ids_of(model.tokenizer, prompt)
        states = plain_pass(model.hf_model, ids)[0]
        assert relative_error(every.select([i]).states, states[:, [1, 3]]) < 1e-4
        before_end_of_turn = ids.index(model.tokenizer.eos_token_id) - 1
        assert relative_error(user.states[i], states[before_end_of_turn]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "mistral", "phi3/longrope"])
def test_generation_records_the_same_states(family):
    model = tiny.model(family)
    trace, replies = model.trace_and_generate(PROMPTS, 5, sublayers=True)
    alone = model.trace(PROMPTS, sublayers=True)
    assert relative_error(trace.states, alone.states) < 1e-4
    assert relative_error(trace.mid, alone.mid) < 1e-4
    assert replies == model.generate(PROMPTS, 5)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_swapping_equals_a_plain_hook(family):
    model = tiny.model(family)
    trace = model.trace(PROMPTS[:3])
    patched = model.patched_endpoints(trace, [1, 2, 0])

    def patch(_, __, output):
        output[0, -1] = trace.states[2, 2]

    handle = tiny.blocks_of(model.hf_model)[1].register_forward_hook(patch)
    expected = plain_pass(model.hf_model, ids_of(model.tokenizer, PROMPTS[1]))[0][-1, -1]
    handle.remove()
    assert relative_error(patched[1, 2], expected) < 1e-4
    assert torch.equal(patched[1, -1], trace.states[2, -1])


@pytest.mark.parametrize("family", ["gpt_neox", "cohere", "llama", "gemma2", "olmo2"])
def test_a_huge_first_token_does_not_mislead_the_search_in_bfloat16(family):
    hf = tiny.network(family).bfloat16()
    huge = torch.tensor([1000] + [1] * 99).bfloat16()[:, None]
    mlp = tiny.blocks_of(hf)[1].mlp

    class Huge(type(mlp)):
        def forward(self, given):
            return super().forward(given) * huge[: given.shape[1]]

    mlp.__class__ = Huge
    found, expected = (
        m._engine.twin.anatomy.blocks for m in (el.Model(hf, tiny.tokenizer()), tiny.model(family))
    )
    assert [(b.parallel, b.has_mid, b.midpoint is b.mlp) for b in found] == [
        (b.parallel, b.has_mid, b.midpoint is b.mlp) for b in expected
    ]
