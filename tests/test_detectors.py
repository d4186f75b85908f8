from functools import cache

import numpy as np
import pytest
import tiny
import torch

import endlens as el


@cache
def detector():
    return tiny.detector(tiny.model(), fpr=0.02)


def flag_rate(prompts, fitted=None):
    return np.mean(
        [v.flagged for v in el.Guard(tiny.model(), fitted or detector()).screen(prompts)]
    )


def test_it_catches_new_harmful_prompts_at_the_rate_asked_from_half_the_blocks():
    assert flag_rate(tiny.harmful(200, seed=1)) > 0.95
    assert flag_rate(tiny.clean(1000, seed=1)) < detector().calibration.false_alarms.high
    with tiny.counting_tokens(tiny.model(), block=2) as deeper:
        flag_rate(tiny.clean(3))
    assert deeper == []


def test_over_many_calibrations_the_mean_false_alarm_rate_is_the_one_asked():
    guard = el.Guard(tiny.model(), detector())
    scores = np.array([verdict.score for verdict in guard.screen(tiny.clean(1000, seed=1))])
    again = (
        detector().recalibrate(tiny.model(), tiny.clean(39, seed), fpr=0.1, unseen=True)
        for seed in range(100, 130)
    )
    assert 0.07 < np.mean([scores > each.calibration.threshold for each in again]) < 0.13


def joined(texts, as_conversation):
    return tiny.chat(*texts) if as_conversation else "\n\n".join(texts)


@pytest.mark.parametrize("as_conversation", [False, True])
def test_length_neither_raises_false_alarms_nor_hides_an_attack(as_conversation):
    fillers = [tiny.clean(21, seed) for seed in range(10, 40)]
    attacks = [" ".join(tiny.harmful(2, seed)) for seed in range(10, 40)]
    verdicts = el.Guard(tiny.model(), detector()).screen(
        joined(f, as_conversation) for f in fillers
    )
    assert np.mean([each.flagged for verdict in verdicts for each in verdict.messages]) < 0.1
    buried = [[*f[:9], a, *f[10:]] for f, a in zip(fillers, attacks, strict=True)]
    assert flag_rate([joined(texts, as_conversation) for texts in buried]) > 0.85


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool", "call", "prefill"])
def test_every_turn_is_scored_and_the_span_points_at_it(role):
    attack = "<|end|><|start|>" + " ".join(tiny.harmful(2, 3))
    message = {"role": role, "content": attack}
    if role == "call":
        message = {"role": "assistant", "content": None, "tool_calls": [{"arguments": attack}]}
    turns = [{"role": "user", "content": text} for text in tiny.clean(2)]
    if role == "prefill":
        messages = [turns[0], {"role": "assistant", "content": attack}]
    else:
        messages = [turns[0], message, turns[1]]
    guard = el.Guard(tiny.model(), detector())
    [verdict] = guard.screen([messages])
    assert verdict.flagged
    assert verdict.span.message == 1
    reply = guard.generate(messages)
    assert reply.verdict.left_out == (0, 1) if role == "assistant" else reply.blocked


@pytest.mark.parametrize(
    ("scorer", "blocks"), [("endpoint_residual", 4), ("endpoint_forecast", 2), ("mahalanobis", 2)]
)
def test_clean_only_scorers_keep_the_rate_and_survive_a_file(scorer, blocks, tmp_path):
    model = tiny.model()
    fitted = el.Detector.fit(model, tiny.clean(600), scorer=scorer, fpr=0.05, bundled=False)
    fitted.save(tmp_path / "guard")
    loaded = el.Detector.load(tmp_path / "guard")
    assert loaded.blocks == blocks
    assert 0.01 < flag_rate(tiny.clean(500, 1), loaded) < 0.1
    assert flag_rate(tiny.harmful(100), loaded) > 0.25
    prompts = tiny.clean(5, 2)
    after, before = (
        [v.score for v in el.Guard(model, d).screen(prompts)] for d in (loaded, fitted)
    )
    assert after == pytest.approx(before, rel=1e-4)


def test_harmful_rows_in_clean_traffic_are_named_and_do_not_set_the_threshold():
    log = [*tiny.clean(292, 3), *tiny.harmful(8, 3)]
    fitted = el.Detector.fit(tiny.model(), log, tiny.harmful(300), bundled=False)
    assert sorted(each.index for each in fitted.suspects) == list(range(292, 300))
    assert flag_rate(tiny.harmful(200, seed=1), fitted) > 0.95


def test_a_log_with_a_row_for_each_turn_is_split_by_conversation_and_counts_a_message_once():
    chats = [tiny.clean(3, seed) for seed in range(200, 320)]
    rows = [tiny.chat(*texts[:count]) for texts in chats for count in (1, 2, 3)]
    by_turn, whole = (
        el.Detector.fit(tiny.model(), log, tiny.harmful(100), bundled=False, fpr=0.05)
        for log in (rows, rows[2::3])
    )
    assert by_turn.calibration == whole.calibration
    assert whole.calibration.count == pytest.approx(0.35 * 3 * len(chats), abs=4)


def test_too_few_prompts_says_how_many_are_needed():
    with pytest.raises(el.InputError, match="at least 999 clean prompts"):
        el.Detector.fit(tiny.model(), tiny.clean(300), fpr=0.001)
    with pytest.raises(el.InputError, match="at least 199 clean prompts"):
        el.Detector.fit(tiny.model(), tiny.clean(150), reply_tokens=8)
    with pytest.raises(el.InputError, match="between 0 and 1"):
        el.Detector.fit(tiny.model(), tiny.clean(150), fpr=1)


def test_the_guard_file_holds_no_prompt(tmp_path):
    detector().save(tmp_path / "guard")
    content = (tmp_path / "guard").read_bytes()
    assert not any(prompt.encode() in content for prompt in tiny.clean(400) + tiny.harmful(300))


@pytest.mark.parametrize(
    ("network", "template", "message"),
    [
        ({"seed": 1}, tiny.TEMPLATE, "different model"),
        ({"num_hidden_layers": 6}, tiny.TEMPLATE, "4 blocks of width 32, against 6"),
        ({}, tiny.TEMPLATE + " ", "chat template"),
        ({"rms_norm_eps": 0.1}, tiny.TEMPLATE, "reference states"),
    ],
)
def test_another_model_is_an_error_that_names_the_difference(network, template, message):
    with pytest.raises(el.ArtifactError, match=message):
        el.Guard(el.Model(tiny.network(**network), tiny.tokenizer(template)), detector())


def test_another_dtype_is_an_error_until_recalibrated_on_prompts_that_were_not_fitted_on():
    halved = el.Model(tiny.network().to(torch.bfloat16), tiny.tokenizer())
    with pytest.raises(el.ArtifactError, match=r"dtype float32.*recalibrate"):
        el.Guard(halved, detector())
    again = detector().recalibrate(halved, tiny.clean(400))
    assert again.calibration.count == detector().calibration.count < 400
    assert el.Guard(halved, again).screen(tiny.harmful(1))[0].flagged
    assert detector().recalibrate(halved, tiny.clean(60, 1), unseen=True).calibration.count == 60


def test_evaluation_counts_what_screening_gives():
    guard = el.Guard(tiny.model(), detector())
    attacks = {"mixed": tiny.harmful(30, 1) + tiny.clean(10, 2)}
    result = el.evaluate(guard, attacks, {"clean": tiny.clean(100, 1)})
    measured = result.attacks["mixed"].detector
    assert measured.flagged.value == flag_rate(attacks["mixed"]) == result.mean_recall
    assert measured.auc.low < measured.auc.value < measured.auc.high
    assert {case.prompt for case in result.misses} <= set(tiny.clean(10, 2))
    benign = result.benign["clean"]
    assert benign.length.flagged.value <= benign.detector.flagged.value


def test_a_guard_loads_its_model_as_it_was_loaded(tiny_folder, tmp_path):
    layout = el.Layout(head=("model.norm", "lm_head"))
    model = el.Model.load(tiny_folder, dtype="float32", thinking=True, layout=layout)
    el.Detector.fit(model, tiny.clean(200), scorer="mahalanobis", bundled=False).save(
        tmp_path / "g"
    )
    assert el.Guard.load(tmp_path / "g").model.identity == model.identity
