from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import plain_pass, plain_reply, relative_error
from transformers import DynamicCache

import endlens as el
from endlens.model.cache import keep_keys, roomy_cache
from endlens.model.packing import Trie

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=10)


@given(SEQUENCES, st.integers(1, 12))
def test_trie_holds_each_prefix_once_and_each_node_sees_just_its_own(sequences, pack_size):
    trie = Trie.of([np.array(each) for each in sequences])
    assert len(trie) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    sees = trie.sees(np.arange(len(trie)), np.arange(len(trie)))
    for sequence, path in zip(sequences, trie.paths, strict=True):
        assert trie.tokens[path].tolist() == sequence
        assert trie.depths[path].tolist() == list(range(len(sequence)))
        for depth, node in enumerate(path):
            assert np.flatnonzero(sees[node]).tolist() == path[: depth + 1].tolist()
    packs = [range(*pack) for pack in trie.packs(pack_size)]
    assert [node for pack in packs for node in pack] == list(range(len(trie)))
    assert max(map(len, packs)) <= pack_size


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "mistral"])
@settings(max_examples=15)
@given(SEQUENCES, st.integers(1, 24))
def test_any_pack_size_gives_the_states_of_single_passes(family, sequences, pack_size):
    model = tiny.model(family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model._engine, "pack_size", pack_size)
        read = dict(model.read([np.array(each) for each in sequences], [0] * len(sequences)))
    for index, sequence in enumerate(sequences):
        assert relative_error(read[index], plain_pass(model.hf_model, sequence)[0]) < 1e-4


@contextmanager
def counting_tokens(module):
    counts = []
    with module.register_forward_hook(lambda _, args, __: counts.append(args[0].shape[:2].numel())):
        yield counts


def test_softmax_models_compute_each_distinct_prefix_once_and_no_padding():
    model = tiny.model()
    prompts = [f"{wrapper} {goal}" for wrapper in ("a" * 90, "b") for goal in tiny.clean(60)]
    ids = [tiny.ids_of(model.tokenizer, prompt) for prompt in prompts]
    with counting_tokens(tiny.blocks_of(model.hf_model)[0]) as counts:
        model.trace(prompts)
    assert len(counts) > 2
    assert sum(counts) == len({tuple(s[:n]) for s in ids for n in range(1, len(s) + 1)})


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text", "gemma2", "bloom", "lfm2"])
def test_other_models_compute_a_shared_prefix_once(family):
    model = tiny.model(family)
    prompts = [wrapper * 200 + goal for wrapper in "xy" for goal in "abcdefgh"]
    with counting_tokens(tiny.blocks_of(model.hf_model)[0]) as counts:
        model.trace(prompts, chat=False)
    assert sum(counts) == 2 * 200 + len(prompts)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_nothing_runs_past_the_deepest_layer(family):
    model = tiny.model(family)
    with counting_tokens(tiny.blocks_of(model.hf_model)[2]) as counts:
        shallow = model.trace(tiny.PROMPTS, layers=[0, 2])
    assert counts == []
    assert relative_error(shallow.states, model.trace(tiny.PROMPTS).states[:, [0, 2]]) < 1e-4
    assert shallow.states.untyped_storage().nbytes() == shallow.states.nbytes


@given(st.integers(1, 3), st.lists(st.tuples(st.integers(1, 300), st.booleans()), max_size=8))
def test_the_roomy_cache_holds_what_the_usual_one_does(heads, steps):
    caches, random = (roomy_cache(), DynamicCache()), torch.Generator().manual_seed(0)
    for count, thinned in steps:
        new = [torch.randn(1, count, heads, n, generator=random).transpose(1, 2) for n in (4, 6)]
        ours, usual = (cache.update(*new, 0) for cache in caches)
        assert all(map(torch.equal, ours, usual))
        for cache in caches if thinned else ():
            keep_keys(cache, np.arange(count % 2, cache.get_seq_length(), 2))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_replies_that_join_and_leave_a_batch_equal_single_runs(family):
    model = el.Model(tiny.network(family), tiny.tokenizer())
    model.generator._max_rows = 12
    prompts = tiny.prompts("abcXYZ", 20)

    def settled(text):
        return len(text) >= 2 + sum(map(ord, text[:1])) % 5

    for prompt, reply in zip(prompts, model.generate(prompts, 8, until=settled), strict=True):
        tokens = plain_reply(model.hf_model, tiny.ids_of(model.tokenizer, prompt), 8)
        openings = [model.encoder.decode(tokens[:n]) for n in range(len(tokens) + 1)]
        assert reply == next(filter(settled, openings), openings[-1])
