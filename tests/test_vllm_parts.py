"""The guard inside an engine, with no vLLM: a toy engine on plain hooks takes its place."""

import random
import re
from functools import cache

import pytest
import serving
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import endlens as el
from endlens.prompts.requests import alone
from endlens.vllm import startup
from endlens.vllm.hearings import Desk, Hearing
from endlens.vllm.ledger import Ledger, Share
from endlens.vllm.marks import MARKS, REPORTS
from endlens.vllm.tap import Tap
from endlens.vllm.tapes import Memo

BLOCK, LIMIT = 4, 16


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return serving.tiny_guard(tmp_path_factory.getbasetemp())


class Engine:
    """One request at a time, in chunks, with a prefix cache, drafts and preemption."""

    def __init__(self, guard, seed=0, memo_blocks=1000, worker=None, monitor=False):
        self.guard, self.rng, self.cached = guard, random.Random(seed), set()
        self.tap, self.hf = Tap(worker or guard.detector), guard.model.hf_model
        self.ledger = Ledger(guard.detector, Memo(BLOCK, memo_blocks), 4096)
        self.desk = Desk(guard.detector, guard.model.encoder, monitor, trust_system=False)
        self.passed = cache(lambda ids: tiny.plain_pass(self.hf, ids))

    def next_token(self, ids):
        return int(self.passed(tuple(ids))[1][-1].argmax())

    def run(self, ids, sent, limit, is_fresh=False):
        """The reply's tokens, and how it ended."""
        tokens, hashes, rng = list(ids), [], self.rng

        def hash_blocks():
            stops = range((len(hashes) + 1) * BLOCK, len(tokens) + 1, BLOCK)
            hashes.extend(tuple(tokens[:stop]) for stop in stops)

        hash_blocks()
        account = self.ledger.open(sent, tokens, hashes)
        hits = [len(each) for each in hashes if each in self.cached and len(each) < len(ids)]
        done = 0 if is_fresh else max(hits, default=0)
        while len(tokens) < len(ids) + limit:
            done = 0 if rng.random() < 0.05 else done
            count, drafts, new = min(len(tokens) - done, rng.choice((3, 20, 500))), [], []
            if done + count == len(tokens):
                for _ in range(rng.choice((0, 3)) * (done >= len(ids))):
                    drafts.append(self.next_token(tokens + drafts) + (rng.random() < 0.3))
                while new == drafts[: len(new)]:
                    new.append(self.next_token(tokens + new))
            shares = {"r": Share(account, done, count + len(drafts), len(drafts))}
            order, states = self.ledger.order(shares), self.passed(tuple(tokens + drafts))[0]
            layers = [states[done:, layer] for layer in self.guard.detector.scorer.layers]
            deliver = self.tap.take(order, ["r"], [0, count + len(drafts)], layers)
            ruling = self.ledger.settle(order, shares, {"r": new}, deliver and deliver()).get("r")
            done += count + max(len(new) - 1, 0)
            self.cached.update(each for each in hashes if len(each) <= done)
            if ruling:
                self.desk.receive(REPORTS.dump_json(ruling.reports))
                if ruling.ending:
                    return tokens[len(ids) :], ruling.ending
                if ruling.last_tokens:
                    return tokens[len(ids) :] + new[: ruling.last_tokens], "length"
            tokens += new
            hash_blocks()
        return tokens[len(ids) :][:limit], "length"

    def send(self, errand, limit=1):
        mark = errand.mark
        limit = limit if mark.limit is None else mark.limit + 1
        return self.run(errand.ids, MARKS.dump_json((mark,)), limit, mark.is_fresh)

    def generate(self, messages):
        hearing = Hearing(self.desk, messages, lambda _: None)
        replies = {errand: self.send(errand, LIMIT) for errand in hearing.errands(None, LIMIT)}
        hearing.hear_reply()
        return hearing.verdict, *replies.get(hearing.answer, ([], "stopped"))


@settings(max_examples=25)
@given(st.integers(0, 1000), st.sampled_from([2, 1000]), st.booleans())
def test_verdicts_and_replies_are_the_guards_however_steps_fall(served, seed, memo_blocks, monitor):
    guard = el.Guard(served.guard.model, served.guard.detector, monitor=monitor)
    engine, rng = Engine(guard, seed, memo_blocks, monitor=monitor), random.Random(seed)
    texts = [rng.choice(rng.choice([served.clean, served.harmful, tiny.clean(40)])) for _ in "abc"]
    for messages in (tiny.chat(*texts[:2]), tiny.chat(*texts), tiny.chat(*texts)):
        expected = guard.generate(messages, LIMIT)
        if expected.finish_reason == "stop":  # the toy engine knows no end of text
            continue
        verdict, tokens, ending = engine.generate(messages)
        tiny.assert_same_verdict(verdict, expected.verdict)
        assert (ending == "stopped") == expected.blocked
        assert expected.blocked or guard.model.encoder.decode(tokens) == expected.text
        assert not tokens or not expected.blocked or verdict.stage == "reply"


def test_a_flagged_tool_blocks_before_any_reply_and_is_scored_once(served):
    engine, chat = Engine(served.guard), alone(served.clean[0], served.harmful[0])
    for count in (2, 1):
        hearing, purposes = Hearing(engine.desk, chat, lambda _: None), []
        for errand in hearing.errands(None, LIMIT):
            purposes.append(errand.mark.purpose)
            assert engine.send(errand) == ([], "stopped")
        assert purposes == ["screening"] * count
        assert (hearing.verdict.message, hearing.answer) == (-1, None)


@pytest.mark.parametrize("sent", [None, '[{"purpose": "reply", "monitor": true}]'])
def test_a_request_with_no_mark_gets_no_token(served, sent):
    assert Engine(served.guard).run([1, 2, 3], sent, LIMIT) == ([], "stopped")


def test_scores_that_are_missing_foreign_or_not_finite_block(served):
    silent, broken = Engine(served.guard), Engine(served.guard)
    silent.tap.take = lambda *_: None
    broken.passed = lambda ids: [each * torch.nan for each in tiny.plain_pass(broken.hf, ids)]
    for engine in (
        silent,
        broken,
        Engine(served.guard, worker=served.guard.detector.with_threshold(9)),
    ):
        verdict, tokens, ending = engine.generate(served.clean[0])
        assert (verdict.flagged, bool(verdict.error), tokens, ending) == (True, True, [], "stopped")


def test_the_reference_states_are_checked_through_the_engine(served):
    engine = Engine(served.guard)
    assert [engine.send(errand) for errand in engine.desk.checking()] == [([], "stopped")]
    engine.passed = lambda ids: tiny.plain_pass(tiny.network(seed=1), ids)
    with pytest.raises(el.ArtifactError, match="reference states"):
        list(map(engine.send, engine.desk.checking()))


@pytest.mark.parametrize(
    "given",
    [
        {"pipeline_parallel_size": 2},
        {"decode_context_parallel_size": 2},
        {"prefill_context_parallel_size": 2},
        {"kv_sharing_fast_prefill": True},
        {"enable_dbo": True},
        {"runner": "pooling"},
        {"convert": "embed"},
        {"kv_transfer_config": {"kv_connector": "NixlConnector"}},
        {"kv_offloading_size": 4},
        {"enable_prompt_embeds": True},
        {"enable_lora": True},
        {"quantization": "fp8"},
        {"quantization_config": {"linear": "fp8"}},
        {"model_weights": "elsewhere"},
        {"weight_transfer_config": {"backend": "nccl"}},
        {"chat_template": "mine.jinja"},
        {"tokenizer_mode": "mistral"},
        {"skip_tokenizer_init": True},
        {"tokens_only": True},
        {"grpc": True},
        {"grpc_port": 1},
        {"worker_cls": "my.Worker"},
        {"scheduler_cls": "my.Scheduler"},
        {"speculative_config": {"method": "eagle3"}},
        {"speculative_config": {"model": "a/drafter"}},
        {"speculative_config": {"num_speculative_tokens": 1}},
        {"spec_method": "mtp"},
        {"dtype": "bfloat16"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_covered_is_refused_by_name(served, given):
    name = next(iter(given)).replace("_", "-")
    with pytest.raises(el.EndlensError, match="speculative" if "spec" in name else name):
        startup.guarding_options(served.file, served.guard.detector, given | {"model": "unread"})


def test_covered_settings_stay_and_other_weights_are_refused(served, tmp_path):
    judge = served.guard.detector
    given = {"model": judge.model.name, "tensor_parallel_size": 2, "dtype": "float"}
    given |= {"speculative_config": {"method": "ngram"}, "additional_config": {"theirs": 1}}
    options = startup.guarding_options(served.file, judge, given)
    assert (options["dtype"], options["additional_config"]["theirs"]) == ("float32", 1)
    with pytest.raises(el.ArtifactError, match="different model"):
        startup.guarding_options(served.file, judge, {"model": tiny.save(tmp_path, seed=1)})


@pytest.mark.parametrize("version", [None, "0.31.2", "0.37.0rc1", "1.33.0"])
def test_the_command_needs_a_vllm_that_it_knows(served, run, tmp_path, monkeypatch, version):
    if version:
        (info := tmp_path / "vllm-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
    code, _, said = run("vllm", "--guard", served.file, "-tp", 2, "--max-model-len=9")
    assert code == (2 if version else 5)
    assert re.fullmatch(r"endlens: .*vLLM 0\.32 to 0\.36.*\n", said)
