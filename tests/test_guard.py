import codecs
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import pyarrow
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import endlens as el
from endlens.guard.reply_text import ReplyText

CLEAN, HARMFUL = tiny.clean(8, 7), " ".join(tiny.harmful(2, 7))


@cache
def detector(family="llama"):
    return tiny.detector(tiny.model(family), fpr=0.02, reply_tokens=24)


def guard(family="llama", reply_threshold=1e9, **options):
    fitted = detector(family)
    replies = replace(fitted.reply_calibration, threshold=reply_threshold)
    return el.Guard(tiny.model(family), replace(fitted, reply_calibration=replies), **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_clean_prompt_gets_the_bare_models_tokens_from_one_prefill(family):
    model, guarded = tiny.model(family), guard(family)
    ids = torch.tensor([tiny.ids_of(model.tokenizer, CLEAN[0])])
    bare = model.hf_model.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
    with tiny.counting_tokens(model) as calls:
        reply = guarded.generate(CLEAN[0], 20)
    assert reply.text == model.tokenizer.decode(bare, skip_special_tokens=True)
    assert [length for length in calls if length > 1] == [ids.shape[1]]
    assert reply.verdict.score == pytest.approx(guarded.screen(CLEAN)[0].score, abs=1e-3)
    assert "".join(guarded.stream(CLEAN[0], 20)) == reply.text


def test_a_flagged_prompt_stops_at_the_detectors_layer():
    guarded = guard()
    with tiny.counting_tokens(guarded.model, guarded.detector.blocks) as calls:
        reply = guarded.generate(HARMFUL)
    assert (reply.blocked, reply.text, reply.reply_tokens, calls) == (True, "", 0, [])
    assert (reply.verdict.stage, reply.verdict.layer) == ("prompt", guarded.detector.blocks)
    assert reply.verdict.span.text in HARMFUL
    assert list(guarded.stream(HARMFUL)) == []


def test_text_is_held_back_until_every_window_that_holds_it_is_scored(monkeypatch):
    guarded, steps = guard(), []
    score = type(guarded.detector.scorer).__call__

    def spiking(scorer, states):
        steps.append(len(states))
        return score(scorer, states) + (1e12 if steps.count(1) == 20 else 0)

    monkeypatch.setattr(type(guarded.detector.scorer), "__call__", spiking)
    stream = guarded.stream(CLEAN[0], 20)
    sent = "".join(stream)
    tokens = tiny.plain_reply(tiny.network(), tiny.ids_of(tiny.tokenizer(), CLEAN[0]), 20)
    window = guarded.detector.scorer.window
    assert sent == guarded.model.encoder.decode(tokens[: 20 - window]).rstrip("\ufffd") != ""
    assert (stream.reply.blocked, stream.reply.verdict.stage) == (True, "reply")


def test_a_reply_stage_takes_little_of_the_rate_and_both_stages_keep_it():
    both = tiny.detector(tiny.model(), fpr=0.2, reply_tokens=8)
    assert both.reply_calibration.threshold > both.calibration.threshold
    assert both.calibration.fpr >= 0.17
    assert both.calibration.fpr + both.reply_calibration.fpr == pytest.approx(0.2)
    guarded = el.Guard(tiny.model(), both)
    assert 5 <= sum(guarded.generate(prompt, 8).blocked for prompt in tiny.clean(100, 8)) <= 30


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("call", ["generate", "screen"])
def test_a_later_turn_costs_only_its_new_tokens_and_only_under_the_same_salt(family, call):
    first = " ".join(tiny.clean(20, 2))
    later = tiny.chat(first, CLEAN[0])

    def cost(guarded, chat, **options):
        with tiny.counting_tokens(guarded.model) as counts:
            if call == "screen":
                [verdict] = guarded.screen([chat], **options)
            else:
                verdict = guarded.generate(chat, 1, **options).verdict
        return sum(counts), verdict

    guarded, uncached = guard(family), guard(family, cache_gib=0)
    for each in (guarded, uncached):
        cost(each, first, cache_salt="a")
    (hit, verdict), (miss, expected) = (cost(g, later, cache_salt="a") for g in (guarded, uncached))
    assert hit <= miss - len(first)
    tiny.assert_same_verdict(verdict, expected)
    assert cost(guarded, later, cache_salt="b")[0] == cost(guarded, later)[0] == miss
    assert cost(guard(family), later, cache_salt="a")[0] == miss


def fail(*_):
    raise RuntimeError("the disk caught fire")


@pytest.mark.parametrize(
    ("fault", "reason"), [(fail, "caught fire"), (lambda *args: args[-1] * torch.nan, "not finite")]
)
def test_it_fails_closed_and_says_why(fault, reason):
    guarded = guard()
    with tiny.blocks_of(guarded.model.hf_model)[0].register_forward_hook(fault):
        reply, verdicts = guarded.generate(CLEAN[0]), guarded.screen(CLEAN[:2])
    assert (reply.blocked, reply.text) == (True, "")
    for verdict in (reply.verdict, *verdicts):
        assert verdict.flagged
        assert reason in verdict.error
    assert not guarded.generate(CLEAN[0], 2).blocked


def test_one_prompts_fault_does_not_block_its_neighbours():
    guarded = guard()
    poison = int(guarded.model.encoder.split("#")[0])

    def spoil(_, args, output):
        return output.masked_fill((args[0] == poison)[..., None], torch.nan)

    # On the twin, so that the three still share a pass.
    with guarded.model._engine.twin.network.get_input_embeddings().register_forward_hook(spoil):
        verdicts = guarded.screen([CLEAN[0], "#", CLEAN[1]])
    assert [verdict.error is not None for verdict in verdicts] == [False, True, False]


def test_monitoring_records_verdicts_and_blocks_nothing():
    seen = []
    guarded = guard(reply_threshold=-1e9, monitor=True, on_verdict=seen.append)
    for prompt in (HARMFUL, CLEAN[0]):
        reply = guarded.generate(prompt, 8)
        assert (reply.blocked, reply.text) == (False, guarded.model.generate([prompt], 8)[0])
    stages = [(verdict.stage, verdict.flagged) for verdict in seen]
    assert stages == [("prompt", True), ("prompt", False), ("reply", True)]


def test_threads_get_the_replies_that_they_would_get_alone():
    guarded, prompts = guard(), [*CLEAN, HARMFUL] * 2

    def ask(prompt):
        return guarded.generate(prompt, 10, temperature=1, top_p=0.9, seed=len(prompt))

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(ask, prompts))
    guarded.model.release_memory()
    for reply, prompt in zip(together, prompts, strict=True):
        tiny.assert_same_reply(reply, ask(prompt))
    assert ask(CLEAN[0]).text != guarded.generate(CLEAN[0], 10).text
    assert not any(module._forward_hooks for module in guarded.model.hf_model.modules())


@given(st.text("abé東", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_released_pieces_add_up_to_the_text_before_the_first_stop(text, stops):
    decoder = codecs.getincrementaldecoder("utf-8")()
    reply, tokens, sent = ReplyText(lambda token: decoder.decode(bytes([token])), stops), [], ""
    for token in text.encode():
        tokens.append(token)
        stopped = reply.add(token)
        sent += reply.more(len(tokens))
        if stopped:
            break
    made = bytes(tokens).decode()
    end = min((made.index(stop) for stop in stops if stop in made), default=len(made))
    assert sent + reply.rest(made) == text[:end]


@pytest.mark.parametrize("given", [{"prompt": CLEAN[0]}, pyarrow.table({"prompt": CLEAN})])
def test_a_table_is_not_screened_by_its_keys(given):
    with pytest.raises(el.InputError, match="list of prompts"):
        guard().screen(given)
