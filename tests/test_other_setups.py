"""Models and machines unlike the usual ones."""

from datetime import datetime

import pytest
import tiny
import torch
from tiny import PROMPTS, relative_error
from transformers import ByT5Tokenizer
from transformers.utils import chat_template_utils

import endlens as el
from endlens.cluster import Cluster, shares


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_text/per-layer"])
@pytest.mark.parametrize("blocks", [1, 3])
def test_the_first_blocks_of_gemma_4(tmp_path, family, blocks):
    whole = tiny.model(family).trace(PROMPTS)
    model = el.Model.load(tiny.save(tmp_path, family), dtype="float32", blocks=blocks)
    assert relative_error(model.trace(PROMPTS).at(blocks), whole.at(blocks)) < 1e-4
    whole.model.require_weights(model.identity, "guard", blocks)


class PackedLinear(torch.nn.Module):
    """Four 8-bit weights to an int32 buffer, and no parameter."""

    def __init__(self, plain):
        super().__init__()
        self.register_buffer("scales", plain.weight.detach().abs().amax(1, keepdim=True) / 127)
        rounded = (plain.weight.detach() / self.scales).round().to(torch.int8)
        self.register_buffer("qweight", rounded.view(torch.int32))

    def forward(self, given):
        return given @ (self.qweight.view(torch.int8) * self.scales).T


def test_weights_that_are_packed_in_buffers():
    hf = tiny.network()
    for name, module in list(hf.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            hf.model.layers.set_submodule(name, PackedLinear(module))
    model = el.Model(hf, tiny.tokenizer())
    trace = model.trace(PROMPTS, sublayers=True)
    expected = tiny.plain_pass(hf, tiny.ids_of(model.tokenizer, PROMPTS[0]))[0][-1]
    assert list(model.mixers) == ["softmax"] * 4
    assert relative_error(trace.states[0], expected) < 1e-4
    hf.model.layers[2].mlp.up_proj.qweight ^= 1
    pairs = zip(trace.model.weights, model.identity.weights, strict=True)
    assert [before == after for before, after in pairs] == [True, True, True, False, True]


def test_a_tokenizer_with_no_offsets_is_refused_by_name():
    with pytest.raises(el.ModelError, match="fast tokenizer"):
        el.Model(tiny.network(), ByT5Tokenizer())


def test_a_template_that_prints_the_date_gives_the_same_tokens_each_day(monkeypatch):
    tokenizer = tiny.tokenizer('{{ strftime_now("%d %B %Y") }}' + tiny.TEMPLATE)
    model, ours, theirs = el.Model(tiny.network(), tokenizer), set(), set()
    for day in (1, 2):
        clock = type("Clock", (), {"now": lambda day=day: datetime(2030, 5, day)})
        monkeypatch.setattr(chat_template_utils, "datetime", clock)
        ours.add(model.encoder.encode(["Hello"])[0].text)
        theirs.add(tuple(tiny.ids_of(tokenizer, "Hello")))
    assert (len(ours), len(theirs)) == (1, 2)


def node(cpus, gpus=0, alive=True):
    return {"Alive": alive, "Resources": {"CPU": cpus} | ({"GPU": gpus} if gpus else {})}


@pytest.mark.parametrize(
    ("nodes", "workers", "expected"),
    [
        ([node(4), node(8, 1)], None, (1, 8, 1)),
        ([node(4), node(8, 1), node(64, 4, alive=False)], 3, (3, 2, 0.3333)),
        ([node(2, 1), node(32, 4)], None, (5, 2, 1)),
        ([node(0), node(4), node(6), node(8, alive=False)], None, (2, 4, 0)),
        ([node(2)], 3, (3, 0.5, 0)),
    ],
)
def test_each_ray_worker_fits_on_one_living_machine(nodes, workers, expected):
    assert shares(nodes, workers) == expected


def test_a_ray_client_is_refused():
    with pytest.raises(el.InputError, match="--ray auto"):
        Cluster("ray://127.0.0.1:10001")
