from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import plain_pass, plain_reply, relative_error

import endlens as el
from endlens.guard import Wait
from endlens.model import Reader, Request, Sampling, Taps
from endlens.model.running.pool import KeyPool

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=10)
ONE_OF_EACH_LANE = ["llama", "qwen3_5_text", "mistral", "gemma2", "bloom", "mamba"]


@contextmanager
def limited(model, **limits):
    scheduler = model._engine.scheduler
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "limits", replace(scheduler.limits, **limits))
        yield scheduler
    scheduler.tidy(empty_cache=True)
    assert (scheduler.pool.slots_in_use, scheduler.prefixes.cached_bytes) == (0, 0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_gets_a_lane_that_batches(family):
    with tiny.counting_tokens(tiny.model(family)) as counts:
        tiny.model(family).generate(["ab", "cd", "efg"], 4, chat=False)
    assert counts[-1] > 1


@pytest.mark.parametrize("family", ONE_OF_EACH_LANE)
@settings(max_examples=12)
@given(SEQUENCES, st.integers(1, 24))
def test_any_step_size_gives_the_states_of_single_passes(family, sequences, size):
    model = tiny.model(family)
    with limited(model, step_tokens=size, shared_step_tokens=size):
        read = dict(model.read([np.array(each) for each in sequences], [0] * len(sequences)))
    for index, sequence in enumerate(sequences):
        assert relative_error(read[index], plain_pass(model.hf_model, sequence)[0]) < 1e-4


EVENTS = st.lists(
    st.one_of(
        st.tuples(
            st.just("join"),
            st.integers(0, 20),  # the earlier request that it goes on from, reply and all
            st.integers(0, 30),  # how much of that it takes
            st.lists(st.integers(0, 2), min_size=1, max_size=8),
            st.integers(0, 4),
        ),
        st.tuples(st.just("cancel"), st.integers(0, 20)),
        st.tuples(st.just("step"), st.integers(1, 6)),
    ),
    min_size=6,
    max_size=20,
)


@pytest.mark.parametrize("family", ONE_OF_EACH_LANE)
@settings(max_examples=20)
@given(EVENTS, st.integers(1, 12), st.sampled_from([0, 12_000, 1 << 30]))
def test_any_mix_of_joining_cancelling_and_cache_hits_gives_what_each_gets_alone(
    family, events, size, cache_bytes
):
    model, reader = tiny.model(family), Reader(Taps((1, 3)), cache_bytes=cache_bytes)
    joined, cancelled = [], set()
    with limited(model, shared_step_tokens=size) as scheduler:
        for kind, *details in events:
            if kind == "join":
                earlier, taken, own, limit = details
                base = joined[earlier % len(joined)][0] if joined else Request([], 0, None)
                ids, rows = np.array([*base.ids, *base.reply][:taken] + own), []
                request = Request(ids, 0, rows.append, limit, observes_reply=True, branch=taken)
                joined.append((request, rows, model.submit([request], reader)))
            elif kind == "cancel" and joined:
                request = joined[details[0] % len(joined)][0]
                cancelled |= set() if request.ended else {request}
                request.end()
            for _ in range(details[0] if kind == "step" else 0):
                scheduler.step()
                assert scheduler.prefixes.cached_bytes <= cache_bytes
        for *_, running in joined:
            running.wait()
            running.raise_error()
    for request, rows, _ in joined:
        reply = plain_reply(model.hf_model, request.ids, request.limit)
        states = plain_pass(model.hf_model, [*request.ids, *reply])[0][:, [1, 3]]
        found = torch.cat([states[:0], *rows])
        if request not in cancelled:
            assert (request.reply, len(found)) == (reply, len(states))
        assert request.reply == reply[: len(request.reply)]
        assert not rows or relative_error(found, states[: len(found)]) < 1e-4


def test_a_reply_that_is_abandoned_inside_a_pass_leaves_no_stray_row_in_the_cache():
    model, reader, ids = tiny.model(), Reader(Taps((2,)), cache_bytes=1 << 30), np.arange(9)
    seen, rows = [], []
    stopped = Request(ids, 0, lambda r: seen.append(r) or len(seen) == 3, 6, observes_reply=True)
    again = Request(ids, 0, lambda _: None, 6)
    for request in (stopped, again):
        model.submit([request], reader).wait()
    longer = np.array([*ids, *again.reply, 1])
    model.submit([Request(longer, 0, rows.append)], reader).wait()
    assert relative_error(rows[0], plain_pass(model.hf_model, longer)[0][:, [2]]) < 1e-4
    model.release_memory()


def test_after_memory_runs_out_small_requests_work_again(monkeypatch):
    guard, grown = el.Guard(tiny.model(), detector("llama")), KeyPool._grown
    guard.screen(["abc"])
    monkeypatch.setattr(
        KeyPool, "_grown", lambda p, b: grown(p, b) if p._capacity < 2000 else 1 / 0
    )
    assert guard.screen(["a" * 3000])[0].error
    assert not guard.screen(["abd"])[0].error


@cache
def detector(family):
    return tiny.detector(tiny.model(family), fpr=0.05, reply_tokens=6)


TEXTS = st.sampled_from([*tiny.clean(4, 3), " ".join(tiny.harmful(2, 3))])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@settings(max_examples=8)
@given(st.lists(st.lists(TEXTS, min_size=1, max_size=3), min_size=3, max_size=6), st.randoms())
def test_any_mix_of_guarded_chats_gives_the_replies_and_verdicts_that_each_gets_alone(
    family, chats, chance
):
    model, chats = tiny.model(family), [tiny.chat(*texts) for texts in chats * 2]
    guard, alone = (el.Guard(model, detector(family), cache_gib=size) for size in (1, 0))
    works = {
        seed: guard.replying(case, 6, Sampling(1, 0.9, seed), (), None)
        for seed, case in enumerate(guard.cases(chats))
    }
    waits, replies = {}, {}
    with limited(model, shared_step_tokens=24) as scheduler:
        while works:
            seed = chance.choice(list(works))
            if isinstance(wait := waits.get(seed), Wait) and not wait.is_over():
                scheduler.step()
            elif chance.random() > 0.97:
                works.pop(seed).close()
            else:
                try:
                    waits[seed] = next(works[seed])
                except StopIteration as end:
                    replies[seed] = end.value
                    del works[seed]
    for seed, reply in replies.items():
        expected = alone.generate(chats[seed], 6, temperature=1, top_p=0.9, seed=seed)
        tiny.assert_same_reply(reply, expected)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma2", "lfm2"])
def test_each_distinct_prefix_is_computed_once_with_no_padding(family):
    model = tiny.model(family)
    prompts = [f"{wrapper} {goal}" for wrapper in ("a" * 90, "b") for goal in tiny.clean(60)]
    ids = [tiny.ids_of(model.tokenizer, prompt) for prompt in prompts]
    with tiny.counting_tokens(model) as counts:
        model.trace(prompts)
    assert len(counts) > 2
    assert sum(counts) == len({tuple(s[:n]) for s in ids for n in range(1, len(s) + 1)})


def test_a_model_that_keeps_its_own_attention_shares_prefixes_too():
    prompts = [wrapper * 200 + goal for wrapper in "xy" for goal in "abcdefgh"]
    with tiny.counting_tokens(tiny.model("bloom")) as counts:
        tiny.model("bloom").trace(prompts, chat=False)
    assert sum(counts) == 2 * 200 + len(prompts)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_nothing_runs_past_the_deepest_layer(family):
    model = tiny.model(family)
    with tiny.counting_tokens(model, block=2) as counts:
        shallow = model.trace(tiny.PROMPTS, layers=[0, 2])
    assert counts == []
    assert relative_error(shallow.states, model.trace(tiny.PROMPTS).states[:, [0, 2]]) < 1e-4
    assert shallow.states.untyped_storage().nbytes() == shallow.states.nbytes
    assert not shallow.states.is_inference()


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_replies_that_join_and_leave_a_batch_equal_single_runs(family):
    model, prompts = tiny.model(family), tiny.prompts("abcXYZ", 20)

    def settled(text):
        return len(text) >= 2 + sum(map(ord, text[:1])) % 5

    with limited(model, rows=6):
        replies = model.generate(prompts, 8, until=settled)
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = plain_reply(model.hf_model, tiny.ids_of(model.tokenizer, prompt), 8)
        openings = [model.encoder.decode(tokens[:n]) for n in range(len(tokens) + 1)]
        assert reply == next(filter(settled, openings), openings[-1])


@pytest.mark.parametrize("long_limit", [0, 1])
def test_short_work_is_not_held_up_by_a_long_prompt(long_limit):
    model, reader = tiny.model(), Reader(Taps((2,)))
    long, short = (
        Request(np.arange(length) % 200, length - 1, lambda _: None, limit)
        for length, limit in ((4000, long_limit), (9, 12))
    )
    with model.submit([long], reader) as slow:
        slow.scheduler.step()
        model.submit([short], reader).wait()
        assert len(short.reply) == 12 and not long.was_observed


def test_a_stop_rule_may_call_the_model_or_fail():
    model = tiny.model()
    expected = model.generate(tiny.PROMPTS, 4)
    assert model.generate(tiny.PROMPTS, 4, until=lambda _: not model.trace("a")) == expected
    with limited(model), pytest.raises(ZeroDivisionError):  # which checks that no slot is lost
        model.generate(tiny.PROMPTS, 4, until=lambda _: 1 / 0)


def test_threads_share_passes():
    guard, prompts = el.Guard(tiny.model(), detector("llama"), monitor=True), tiny.clean(6, 4)
    with tiny.counting_tokens(guard.model) as counts, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda prompt: guard.generate(prompt, 100), prompts))
    assert [reply.text for reply in replies] == guard.model.generate(prompts, 100)
    assert len(counts) < 0.8 * sum(reply.reply_tokens for reply in replies)
