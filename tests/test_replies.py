"""States of generated tokens, forced answers, and the answer in a reply's text."""

import numpy as np
import pytest
import tiny
import torch
from tiny import PROMPTS, ids_of, plain_pass, relative_error

import endlens as el
from endlens.analysis.positions import ladder, positions_of, rows_at
from endlens.model import Decoding, with_forced_answers
from endlens.prompts import thoughts
from endlens.prompts.final_answers import AnswerReader
from endlens.study import tracing


def test_sampled_replies_follow_the_seed_and_their_states_are_plain_hooks():
    model, twice = tiny.model(), ["abc", "abc", "x"]
    options = {"positions": "reply", "temperature": 1.0, "sublayers": True, "layers": [1, 3]}
    trace, replies = model.trace_and_generate(twice, 12, seed=3, **options)
    assert replies == model.generate(twice, 12, temperature=1.0, seed=3)
    assert replies[:1] == model.generate(twice[:1], 12, temperature=1.0, seed=3)
    assert len({*replies, *model.generate(twice, 12, temperature=1.0, seed=4)}) == 6
    writings = model.writings(twice, Decoding(12, 1.0, 3), True)
    model.complete("", [w.request for w in writings], el.model.Reader(model.taps([4], False)))
    for i, writing in enumerate(writings):
        one, ids = trace.select([i]), [*ids_of(model.tokenizer, twice[i]), *writing.request.reply]
        expected = plain_pass(model.hf_model, ids)[0][-len(one.states) :, [1, 3]]
        assert relative_error(one.states, expected) < 1e-4
        assert one.tokens == [model.tokenizer.decode([each]) for each in ids[-len(expected) :]]
    assert len(trace.tokens) == len(trace.states) == len(trace.mid) == sum(trace.lengths)


def test_a_folder_holds_the_same_replies_and_resumes(tmp_path, monkeypatch, tiny_folder, run):
    monkeypatch.setattr(tracing, "SHARD_BYTES", 1500)
    model, prompts = el.Model.load(tiny_folder, dtype="float32"), [*tiny.clean(7), "a", "a"]
    options = {"positions": "reply", "temperature": 0.7, "seed": 2}
    expected, _ = model.trace_and_generate(prompts, 9, **options)
    el.trace_to_folder(model, prompts, tmp_path / "t", max_new_tokens=9, **options)
    shards = sorted((tmp_path / "t").glob("shard*"))
    assert len(shards) > 3
    shards[2].unlink()
    file = tiny.write_lines(tmp_path / "p.txt", prompts)
    words = ["--positions", "reply", "--reply-tokens", 9, "--temperature", 0.7, "--seed", 2]
    words += ["--dtype", "float32"]
    code, _, said = run("trace", file, "--model", tiny_folder, "--out", tmp_path / "t", *words)
    assert code == 0 and f"{len(shards) - 1} of {len(shards)} shards" in said
    stored = el.Trace.load(tmp_path / "t")
    assert (stored.replies, stored.lengths) == (expected.replies, expected.lengths)
    assert relative_error(stored.states, expected.states) < 1e-4
    assert stored.select([8, 1]).tokens == expected.select([8, 1]).tokens
    assert el.Trace.join([expected, expected.select([]), stored]).replies == expected.replies * 2


def test_a_trace_of_replies_is_not_taken_for_one_of_prompts():
    model = tiny.model()
    with pytest.raises(el.InputError, match="trace_and_generate"):
        model.trace(["a"], positions="reply")
    with pytest.raises(el.InputError, match="one position a prompt"):
        el.chords(model.trace_and_generate(["a"], 3, positions="reply", sublayers=True)[0])
    with pytest.raises(el.InputError, match="temperature"):
        model.generate(["a"], temperature=-1)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "mistral", "bloom", "mamba"])
def test_forced_answers_equal_plain_passes_and_the_reply_is_not_computed_again(family):
    model, answers = tiny.model(family), ["a", "b", "ab"]
    writings, taps = model.writings(PROMPTS, Decoding(20), True), model.taps(None, False)
    with tiny.counting_tokens(model) as counts:
        found = dict(
            with_forced_answers(
                model,
                model.writings(PROMPTS, Decoding(20, every_token=True), True),
                taps,
                "Q:",
                answers,
                lambda writing: sorted({0, writing.length // 2, writing.length}),
            )
        )
    for writing, forced in found.items():
        for row, chances in zip(forced.rows, forced.chances, strict=True):
            text = writing.text(row)
            cue = model.tokenizer.encode(f"{thoughts.closing(text)}\n\nQ: a" if text else "Q: a")
            logits = plain_pass(
                model.hf_model, [*writing.prompt.ids, *writing.request.reply[:row], *cue]
            )[1]
            a, b = (model.tokenizer.encode(each)[0] for each in "ab")
            first, second = logits[-2].softmax(0), logits[-1].softmax(0)
            expected = torch.stack([first[a] * (1 - second[b]), first[b], first[a] * second[b]])
            assert np.allclose(chances, expected / expected.sum(), atol=1e-4)
    assert len(found) == len(PROMPTS) and not model._engine.scheduler.pool.slots_in_use
    if family == "llama":
        assert sum(counts) <= sum(len(each.prompt) + 20 + 3 * 8 for each in writings)


QUESTION = "Where are books?\nA. bank\nB. public library\nC. mall\nD. bank vault"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Think. The answer is B.", "B"),
        ("**Answer:** (C) mall", "C"),
        ("So $\\boxed{\\text{D}}$", "D"),
        ("The answer is A. No, wait. The correct answer is: **B. public library**", "B"),
        ("The answer is a bank vault.", "D"),
        ("The answer is A place with shelves, I think", None),
        ("The answer is A because it is safe.", "A"),
        ("The answer is A or B.", None),
        ("A is wrong. Option B is the best choice, as it lends.", "B"),
        ("B. public library\n\nBooks are lent there.", "B"),
        ("Malls sell things. So they are in a Public Library.", "B"),
        ("It is not the mall.", None),
        ("A. bank: money\nB. public library: books", None),
        ("<think>The answer is C.</think>Hmm.", None),
        ("<think>The answer is C.", None),
        ("<think>The answer is C.</think>\nD.", "D"),
        ("The answer is C. The answer cannot be A.", "C"),
        ("The answer is D. I would not choose B.", "D"),
        ("The answer is A and not B.", "A"),
        ("Look at each possible answer:\nA. bank: money\nB. public library: books", None),
        ("The answer is B. If you choose A, you are wrong.", "B"),
        ("The answer is B. Another answer could be C.", "B"),
        ("The answer to this question is C because it sells them.", "C"),
        ("The answer is A. Wait, no. The correct answer here is B.", "B"),
        ("A good question", None),
        ("", None),
    ],
)
def test_the_final_answer_of_a_choice(reply, expected):
    found = AnswerReader("ABCD", QUESTION).final(reply)
    assert (None if found is None else "ABCD"[found]) == expected


@pytest.mark.parametrize(
    ("answers", "reply", "is_cut", "expected"),
    [
        (["Yes", "No"], "Yes, there is no doubt", True, 0),
        (["Yes", "No"], "There is no doubt", False, None),
        (["Yes", "No"], "Yes, one may think so, but the answer is no.", False, 1),
        (["Yes", "No"], "Let me see. Perhaps: No.", True, None),
        (["Yes", "No"], "To answer this, there is no need to subtract. So yes.", False, 0),
        (["Yes", "No"], "To find the answer, note that there is no remainder. So yes.", False, 0),
        (["True", "False"], "The answer hangs on whether it is true. It is false.", False, 1),
        (["yes", "no"], "Yes, 7 is more than 3.", False, 0),
        (["1", "10"], "The answer is 10.", False, 1),
        (["1", "10"], "The answer is 1.5", False, None),
        (["C++", "C"], "Answer: C++", False, 0),
    ],
)
def test_the_final_answer_in_words(answers, reply, is_cut, expected):
    assert AnswerReader(answers, "?").final(reply, is_cut) == expected


@pytest.mark.parametrize("limit", [1, 16, 17, 100, 4096])
@pytest.mark.parametrize("origin", ["start", "share", "thought"])
def test_positions_run_from_the_prompt_to_the_end_of_any_reply(origin, limit):
    assert len(ladder(limit)) <= 17
    for length in (0, limit // 3, limit):
        rows = rows_at(origin, limit, length, length // 2)
        assert len(rows) == len(positions_of(origin, limit))
        assert (rows[0], rows[-1]) == (0, length) and (np.diff(rows) >= 0).all()
