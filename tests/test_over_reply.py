"""A decision across the replies, and stopping them early."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import scripted
import tiny
import torch
from scripted import CUE, LAYER, POSITION, PROMPTS, SAID, leaning

import endlens as el
from endlens import report
from endlens.analysis.classes import Split
from endlens.analysis.over_reply import over_reply
from endlens.analysis.positions import Checkpoints, Replies
from endlens.analysis.stopping import early_stop
from endlens.trace import Written


def decided(prompts=PROMPTS, labels=None, **options):
    options = {"answers": ["X", "Y"], "over_reply": 16, "cue": CUE} | options
    return el.decide(scripted.model(), prompts, labels, **options)


@pytest.fixture(scope="module")
def found():
    return decided([*PROMPTS[:70], "c!", "d!"], time_stop=True)


def test_the_end_of_a_thought_is_marked():
    trace, [text] = scripted.model().trace_and_generate(["c"], 64, positions="reply")
    [reply] = trace.replies
    assert trace.tokens[reply.thought_end] == "</think>" and not reply.is_cut
    assert (
        "".join(trace.tokens[1:]) == text == f"<think>aaaaaaa</think>{leaning('c')}{scripted.TAIL}"
    )


def test_a_planted_position_and_layer_are_recovered(found):
    reply, auc = found.reply, np.array(found.reply.auc)
    assert auc.shape == (17, 5) and reply.positions == list(range(17))
    planted = np.outer(np.arange(17) >= POSITION, np.arange(5) >= LAYER)
    planted[SAID, 0] = True  # the answer's own embedding
    assert ((auc > 0.9) == planted).all()
    assert reply.first_position == {"probe": POSITION, "text": SAID, "forced": POSITION}
    assert reply.lead.value == reply.forced_lead.value == SAID - POSITION and reply.lead.low > 0
    assert (reply.counts["no_answer"], reply.counts["used"], reply.counts["cut_off"]) == (2, 70, 72)
    assert found.recoverable_layer is None and found.classes == ["X", "Y"]


def test_it_is_saved_loaded_and_drawn(found, tmp_path):
    found.save(tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())["reply"]["auc"] == found.reply.auc
    again = el.load_result(tmp_path)
    assert again.reply == found.reply
    assert re.search(
        f"recoverable {SAID - POSITION} .{{,40}} tokens before", report.page(again), re.S
    )
    assert np.array(again.figure().data[0].z).shape == (5, 17)


def test_a_reply_stops_when_it_knows(found):
    new = PROMPTS[70:]
    answered = el.answer_early(scripted.model(), new, found)
    assert (
        np.mean([each.answer != leaning(p) for each, p in zip(answered, new, strict=True)]) <= 0.15
    )
    assert all(each.was_stopped for each in answered)
    assert max(len(each.text) for each in answered) <= len("<think>aaaaaaa</think>X")
    stop = found.reply.stop
    assert stop.timing.prompts == 14 and "14 held-out prompts took" in report.page(found)
    assert stop.differs.low <= stop.rate and stop.stopped_tokens < stop.full_tokens == 16
    assert np.mean([each.tokens for each in answered]) == pytest.approx(stop.stopped_tokens, abs=2)
    with pytest.raises(el.ArtifactError):
        el.answer_early(tiny.model(), new, found)


def test_positions_count_back_from_the_thought_and_a_label_can_be_the_decision():
    labels = ["even" if leaning(each) == "X" else "odd" for each in PROMPTS[:44]]
    answers = {"even": "X", "odd": "Y"}
    found = decided(PROMPTS[:44], labels, answers=answers, over_reply=12, count_from="thought")
    assert found.reply.positions == [*range(-9, 1), 12] and found.agreement.value == 1
    assert found.reply.first_position["probe"] == POSITION - len(scripted.THOUGHT)
    assert found.reply.stop is None and "needs about 50 replies" in found.reply.notes[-1]


def test_replies_with_no_answer_and_rare_classes_are_counted():
    with pytest.raises(el.InputError, match=r"6 of 6 replies have no answer.*6 of those were cut"):
        decided(PROMPTS[:6], over_reply=2)
    with pytest.raises(el.InputError, match=r"Too few replies of a class.*of 7 .*1 of 7 replies"):
        decided([*PROMPTS[:6], "c!"], over_reply=11, count_from="share")


def test_the_command(tiny_folder, tmp_path, run):
    rows = [f"{text},{kind}" for kind in "ab" for text in tiny.prompts(kind + "cd", 15)]
    file = tiny.write_lines(tmp_path / "p.csv", ["prompt,kind", *rows])
    words = ["--label", "kind", "--over-reply", "20", "--count-from", "share", "--temperature", "1"]
    code, shown, _ = run("decide", file, "--model", tiny_folder, "--out", tmp_path, *words)
    results = json.loads((tmp_path / "results.json").read_text())
    assert code == 0 and "words give the answer away" in shown and "no answer in them" in shown
    assert np.shape(results["reply"]["auc"]) == (11, 5) and len(results["auc"]["probe"]) == 5


def simulated(random, count, signal):
    """Replies of 8 tokens whose forced answer is right from a token of their own on."""
    finals, settles = random.integers(2, size=count), random.integers(8, size=count)
    is_settled = np.arange(9) >= settles[:, None]
    forced = np.where(is_settled, finals[:, None], random.integers(2, size=(count, 9)))
    states = random.normal(size=(count, 9, 5, 8))
    states[..., 0] += signal * is_settled[..., None]
    trace = replace(
        tiny.model().trace(["a"]),
        states=torch.tensor(states).flatten(0, 1),
        prompts=("a",) * count,
        lengths=(9,) * count,
        replies=(Written("", (), 8, None, False),) * count,
    )
    kept = [Checkpoints([*range(9)], [0] * 9, np.eye(2)[f].tolist(), [0] * 9) for f in forced]
    return Replies(trace, kept, "start", 8), finals.tolist()


@pytest.mark.parametrize("signal", [0, 4])
def test_the_stop_rule_keeps_its_rate_and_beats_a_cut_only_with_a_signal(signal):
    random, stops = np.random.default_rng(0), []
    for seed in range(20):
        replies, finals = simulated(random, 200, signal)
        stops.append(early_stop(replies, finals, range(200), "XY", CUE, 0.1, seed)[0])
    assert 0.06 < np.mean([each.differs.value for each in stops]) <= 0.11
    assert (np.mean([each.advantage.value for each in stops]) > 0.03) == bool(signal)


def test_the_stop_rule_keeps_its_rate_when_replies_come_in_groups_of_copies():
    random, groups, changed = np.random.default_rng(0), np.repeat(range(30), 5), []
    for seed in range(20):
        replies, finals = simulated(random, 30, 0)
        copies = replace(
            replies, trace=replies.trace.select(groups), kept=[replies.kept[i] for i in groups]
        )
        finals = [finals[i] for i in groups]
        changed.append(early_stop(copies, finals, groups, "XY", CUE, 0.1, seed)[0].differs.value)
    assert np.mean(changed) <= 0.11
    with pytest.raises(el.InputError, match="there are 30"):
        early_stop(copies, finals, groups, "XY", CUE, 0.05, 0)


def test_a_reply_that_ends_at_a_checkpoint_can_still_be_stopped_there():
    replies, finals = simulated(np.random.default_rng(0), 200, 0)
    right = [np.eye(2)[[final] * 8 + [1 - final]].tolist() for final in finals]
    kept = [replace(each, chances=own) for each, own in zip(replies.kept, right, strict=True)]
    at_the_limit, ended = (
        early_stop(replace(replies, kept=kept, limit=limit), finals, range(200), "XY", CUE, 0.1, 0)
        for limit in (8, 9)
    )
    assert at_the_limit[0].rule.threshold < -1e6 < ended[0].rule.threshold


def test_noise_has_no_position_and_the_choice_of_a_layer_adds_no_auc():
    random, aucs = np.random.default_rng(1), []
    for seed in range(12):
        replies, finals = simulated(random, 40, 0)
        reply = over_reply(replies, Split.of(finals, range(40), seed), [], [], seed)
        assert reply.lead is None and reply.first_position["probe"] is None
        aucs += reply.readers["probe"]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.025)
