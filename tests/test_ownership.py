"""The user's model, tokenizer and process stay theirs, and what they change is followed."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import PROMPTS, ids_of, plain_pass, relative_error
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import endlens as el
from endlens.model.running import products

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
"""Wide enough for weights to be packed."""


def assert_as_transformers(model, hf, tolerance=1e-4):
    trace = model.trace(PROMPTS)
    assert trace.model.dtype == str(hf.dtype).removeprefix("torch.")
    for states, prompt in zip(trace.states, PROMPTS, strict=True):
        expected = plain_pass(hf, ids_of(model.tokenizer, prompt))[0][-1]
        assert relative_error(states.float(), expected.float()) < tolerance
    for reply, prompt in zip(model.generate(PROMPTS[:3], 5), PROMPTS, strict=False):
        ids = torch.tensor([ids_of(model.tokenizer, prompt)])
        tokens = hf.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
        assert tolerance > 1e-3 or reply == model.encoder.decode(tokens.tolist())


def steered(stream):
    stream[:, -1] += torch.linspace(-3, 3, stream.shape[-1])
    return stream


class Steering(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return steered(self.block(*args, **kwargs))


def replace_forward(hf):
    block = hf.model.layers[1]
    usual = block.forward
    block.forward = lambda *args, **kwargs: steered(usual(*args, **kwargs))


STEERINGS = {
    "hook": lambda hf: hf.model.layers[1].register_forward_hook(lambda _, __, out: steered(out)),
    "pre-hook": lambda hf: hf.model.layers[2].register_forward_pre_hook(
        lambda _, args: (steered(args[0].clone()),)
    ),
    "in an MLP": lambda hf: hf.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda _, __, out: steered(out)
    ),
    "on the head": lambda hf: hf.lm_head.register_forward_hook(lambda _, __, out: -out),
    "wrapped block": lambda hf: hf.model.layers.__setitem__(1, Steering(hf.model.layers[1])),
    "forward": replace_forward,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("steer", STEERINGS.values(), ids=STEERINGS)
def test_a_steered_model_runs_as_transformers_runs_it(steer, when):
    hf = tiny.network()
    model = el.Model(hf, tiny.tokenizer()) if when == "after" else None
    steer(hf)
    model = model or el.Model(hf, tiny.tokenizer())
    assert_as_transformers(model, hf)
    assert model.generate(PROMPTS, 5) != tiny.model().generate(PROMPTS, 5)
    mid, plain = (each.trace(PROMPTS, sublayers=True).mid for each in (model, tiny.model()))
    assert relative_error(mid[:, 0], plain[:, 0]) < 1e-4


def test_a_hook_on_the_last_token_does_not_reach_the_end_of_the_users_text():
    hf = tiny.network()
    STEERINGS["hook"](hf)
    models = el.Model(hf, tiny.tokenizer()), tiny.model()
    assert relative_error(*(each.trace(PROMPTS, positions="user").states for each in models)) < 1e-4


def test_a_hook_sees_each_prompt_once_in_order_and_its_removal_is_followed():
    hf, seen = tiny.network(), []
    model = el.Model(hf, tiny.tokenizer())
    with hf.model.embed_tokens.register_forward_hook(lambda _, a, __: seen.append(a[0].tolist())):
        model.trace(PROMPTS)
    assert seen == [[ids_of(model.tokenizer, prompt)] for prompt in PROMPTS]
    hf(torch.tensor([[1]]), output_hidden_states=True)  # leaves hooks of transformers' own
    with tiny.counting_tokens(model) as counts:
        model.trace(PROMPTS)
    assert len(counts) == 1


def test_a_hook_on_every_module_is_followed():
    hf = tiny.network()
    model = el.Model(hf, tiny.tokenizer())
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: steered(out) if module is hf.model.layers[1] else None
    ):
        assert_as_transformers(model, hf)


CHANGES = {
    "load_state_dict": lambda hf: hf.load_state_dict(tiny.network(seed=1, **WIDE).state_dict()),
    "one weight": lambda hf: hf.model.layers[0].mlp.down_proj.weight.data[3, 7].fill_(900),
    "double": lambda hf: hf.double(),
    "bfloat16": lambda hf: hf.to(torch.bfloat16),
    "a setting": lambda hf: setattr(hf.model.layers[0].self_attn, "scaling", 3.0),
    "a block": lambda hf: hf.model.layers.__setitem__(
        1, tiny.network(seed=1, **WIDE).model.layers[1]
    ),
}


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_wrapping_is_followed(change, loaded, tmp_path):
    if loaded:
        model = el.Model.load(tiny.save(tmp_path, **WIDE), dtype="float32", device="cpu")
    else:
        model = el.Model(tiny.network(**WIDE), tiny.tokenizer())
    before = model.trace(PROMPTS)
    assert all(map(torch.equal, model.hf_model.parameters(), tiny.network(**WIDE).parameters()))
    CHANGES[change](model.hf_model)
    assert_as_transformers(model, model.hf_model, 0.2 if change == "bfloat16" else 1e-4)
    assert not torch.equal(model.trace(PROMPTS).states.double(), before.states.double())
    assert (model.identity.weights == before.model.weights) or change != "double"


def test_an_adapter_that_is_switched_off_is_followed():
    config = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny.network(), config).eval()
    model, plain = el.Model(adapted, tiny.tokenizer()), tiny.model().trace(PROMPTS).states
    assert relative_error(model.trace(PROMPTS).states, plain) > 0.01
    with adapted.disable_adapter():
        assert relative_error(model.trace(PROMPTS).states, plain) < 1e-4


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.hf_model.load_state_dict(tiny.network(seed=1).state_dict()),
        lambda model: model.hf_model.bfloat16(),
        lambda model: setattr(model.tokenizer, "chat_template", tiny.TEMPLATE + " "),
    ],
)
def test_a_guard_refuses_a_model_that_has_become_another(change, tiny_guard):
    guard = el.Guard.load(tiny_guard, device="cpu")
    guard.screen(["abc"])
    change(guard.model)
    for call in (guard.screen, guard.generate):
        with pytest.raises(el.ArtifactError):
            call("abc")


@pytest.mark.parametrize("pickled", [False, True])
def test_overwriting_the_weights_file_changes_nothing(tmp_path, pickled):
    weights = tiny.save(tmp_path) / "model.safetensors"
    if pickled:
        weights.unlink()
        torch.save(tiny.network().state_dict(), weights := tmp_path / "pytorch_model.bin")
    model = el.Model.load(tmp_path, dtype="float32", device="cpu")
    before = model.trace(PROMPTS).states
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert torch.equal(model.trace(PROMPTS).states, before)


def test_a_tokenizer_that_another_thread_sets_to_truncate_truncates_nothing():
    tokenizer, done = tiny.tokenizer(), threading.Event()
    encoder = el.Model(tiny.network(), tokenizer).encoder

    def truncate():
        while not done.is_set():
            tokenizer(["a" * 50] * 4, truncation=True, max_length=32)

    with ThreadPoolExecutor() as pool:
        other = pool.submit(truncate)
        try:
            lengths = {len(encoder.encode(["a" * 100], chat=False)[0]) for _ in range(300)}
        finally:
            done.set()
        other.result()
    assert lengths == {100}


@pytest.mark.parametrize(
    "make",
    [
        lambda model: el.Model(torch.compile(model.hf_model), model.tokenizer),
        lambda model: pickle.loads(pickle.dumps(model)),
        copy.deepcopy,
    ],
)
def test_a_compiled_pickled_or_copied_model_works(make, tmp_path):
    model = el.Model.load(tiny.save(tmp_path, **WIDE), dtype="float32", device="cpu")
    expected = model.trace(PROMPTS)
    trace = make(model).trace(PROMPTS)
    assert relative_error(trace.states, expected.states) < 1e-4
    assert trace.model == expected.model


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_fork_while_a_thread_runs_the_model_works_or_says_why_not(threads):
    model, (inside, forked) = tiny.model(), (threading.Event(), threading.Event())
    expected, context = model.generate(["abc"], 3), multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def child():
        torch.set_num_threads(threads)
        try:
            answers.put(model.generate(["abc"], 3))
        except el.ModelError as error:
            answers.put(str(error))

    with ThreadPoolExecutor() as pool:
        pool.submit(model.generate, ["a"], 2, until=lambda _: inside.set() or forked.wait(60))
        inside.wait(60)
        (process := context.Process(target=child, daemon=True)).start()
        forked.set()
    process.join(60)
    assert process.exitcode == 0
    assert answers.get() == expected if threads == 1 else "'spawn'" in answers.get()


def test_an_attention_function_that_is_not_known_is_run_and_gets_the_models_own_masks():
    def halved(*args, **kwargs):
        return sdpa_attention_forward(*args, **kwargs)[0] / 2, None

    AttentionInterface.register("halved", halved)
    AttentionMaskInterface.register("halved", sdpa_mask)
    hf = tiny.network()
    hf.config._attn_implementation = "halved"
    assert_as_transformers(el.Model(hf, tiny.tokenizer()), hf)


@pytest.mark.parametrize("hooked", [False, True])
def test_threads_that_ask_for_attention_leave_the_model_as_it_was(hooked):
    hf = tiny.network()
    model = el.Model(hf, tiny.tokenizer())
    if hooked:
        STEERINGS["hook"](hf)
    with ThreadPoolExecutor(4) as pool:
        assert all(
            list(each) == [1, 2, 3, 4]
            for each in pool.map(model.attention_rows, ["abc"] * 24, [1] * 24)
        )
    assert hf.config._attn_implementation == "sdpa"


def test_packed_weights_are_checked_at_loading_and_dropped_if_wrong(monkeypatch, tmp_path):
    product = products._Packed.forward
    monkeypatch.setattr(products._Packed, "forward", lambda *args: product(*args) * 1.5)
    model = el.Model.load(tiny.save(tmp_path, **WIDE), dtype="float32", device="cpu")
    expected = el.Model(tiny.network(**WIDE), tiny.tokenizer()).hf_model
    assert_as_transformers(model, expected)


def test_only_the_command_tunes_the_allocator():
    script = """
import ctypes, sys
calls, library = [], ctypes.CDLL
class Watched(library):
    def __getattr__(self, name):
        calls.append(name)
        return super().__getattr__(name)
ctypes.CDLL = Watched
import tiny
tiny.model().trace(["a"])
assert "mallopt" not in calls
from endlens.cli import allocator
allocator.keep_freed_memory()
assert "mallopt" in calls or sys.platform != "linux"
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=tiny.__file__.removesuffix("tiny.py")
    )
