"""The commands decide and compare, on tiny models."""

import csv
import html
import json
import math
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch

import endlens as el
from endlens.prompts.classes import answers_by_class
from endlens.prompts.files import Row
from endlens.trace.trace import StoredTrace

ROOT = Path(__file__).parent.parent
LETTERS = {"low": "abcdefgh", "</script><b>=high": "QRSTUVWXYZ", "sign": "0123456789"}
ROWS = [
    {"prompt": prompt, "kind": kind, "pair": i // 2}
    for kind, letters in LETTERS.items()
    for i, prompt in enumerate(tiny.prompts(letters, 20))
]
PROMPTS = [row["prompt"] for row in ROWS]


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(ROWS[0]))
        writer.writeheader()
        writer.writerows(ROWS)
    return tmp_path / "rows.csv"


@pytest.fixture
def decide(run, table, tiny_folder, tmp_path):
    def decide(*options, out="out"):
        model = ["--model", tiny_folder, "--dtype", "float32"]
        return run("decide", table, *model, "--out", tmp_path / out, *options)

    return decide


def text_of(path):
    body = re.sub(r"<(script|style)\b.*?</\1>", "", path.read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", body)).split())


def plain_log_probability(hf, ids, answer):
    logits = tiny.plain_pass(hf, [*ids, *answer])[1][len(ids) - 1 : -1].log_softmax(-1)
    return float(logits[range(len(answer)), answer].sum())


@cache
def contested(length=1):
    """Two answers between which the tiny model's choice on raw prompts is about even."""
    model, words = tiny.model(), [letter * length for letter in "abcdefghijklmnopqrstuvwxyz"]
    answers = [model.tokenizer.encode(word) for word in words]
    weights = model.trace_and_weigh(PROMPTS, answers, chat=False)[1]
    wins = (weights[:, :, None] > weights[:, None]).float().mean(dim=0)
    return [words[i] for i in divmod(int((wins - 0.5).abs().argmin()), len(words))]


def test_a_column_of_three_classes_gives_results_and_a_report_that_opens_on_its_doubts(
    decide, run, tmp_path
):
    code, out, _ = decide("--label", "Kind", "--group", "pair")
    data = json.loads((tmp_path / "out" / "results.json").read_text())
    assert (code, data["classes"], len(data["auc"]["probe"])) == (0, sorted(LETTERS), 5)
    assert data["recoverable_layer"] == 1
    assert {"readable_layer", "decided_layer"} <= data.keys()
    assert len(set(data["held_out"]["groups"])) == 10
    assert any(note.startswith("The words alone") for note in data["notes"])
    assert out.startswith(f"Warning: {data['notes'][0]}")
    page = tmp_path / "out" / "report.html"
    text, before = text_of(page), page.read_text("utf-8")
    assert text.index(data["notes"][0]) < text.index("Recoverable from layer 1")
    assert "</script><b>=high" in text and "endlens decide" in text
    page.unlink()
    assert run("report", tmp_path / "out")[0] == 0
    assert page.read_text("utf-8") == before


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "bloom"])
def test_answers_are_weighed_as_whole_passes_weigh_them(family):
    model, answers = tiny.model(family), [[5], [5, 9, 2], [7, 1], [7, 3]]
    trace, weights = model.trace_and_weigh(tiny.PROMPTS, answers)
    for prompt, row in zip(tiny.PROMPTS, weights.tolist(), strict=True):
        ids = tiny.ids_of(model.tokenizer, prompt)
        expected = [plain_log_probability(model.hf_model, ids, answer) for answer in answers]
        assert [each - row[0] + expected[0] for each in row] == pytest.approx(expected, abs=1e-3)
    assert tiny.relative_error(trace.states, model.trace(tiny.PROMPTS).states) < 1e-4


@pytest.mark.parametrize("length", [1, 3])
def test_with_only_answers_the_decision_is_the_models_own_choice(decide, tmp_path, length):
    answers, model = sorted(contested(length)), tiny.model()
    assert decide("--answers", ", ".join(answers), "--raw")[0] == 0
    found, encode = el.load_result(tmp_path / "out"), model.tokenizer.encode
    expected = [
        max(answers, key=lambda a: plain_log_probability(model.hf_model, encode(p), encode(a)))
        for p in PROMPTS
    ]
    assert [found.classes[label] for label in found.held_out.labels] == expected
    assert length > 1 or (found.auc["logit_lens"][-1], found.flip_rate[-1]) == (1, 1)


@pytest.mark.parametrize("chat", [False, True])
def test_the_state_is_read_where_the_answers_part(tmp_path, chat):
    model, labels = tiny.model(), ["a"] * 20 + ["b"] * 40
    found = el.decide(model, PROMPTS, labels, answers={"a": "so x", "b": "so y"}, chat=chat)
    turns = [
        [{"role": "user", "content": p}, {"role": "assistant", "content": "so "}] for p in PROMPTS
    ]
    trace = model.trace(turns if chat else [f"{p}so " for p in PROMPTS], chat=chat)
    direct = el.decision_gap(model, trace, labels, readout=("y", "x"), lenses=[])
    assert found.auc["logit_lens"] == pytest.approx(direct.auc["logit_lens"], abs=0.01)
    assert found.readout_tokens == direct.readout_tokens


def test_an_answer_is_not_credited_with_the_longer_one_that_it_begins(monkeypatch):
    def weigh(model, prompts, answers, chat):
        chances = [[0.9, 0.6 if prompt in PROMPTS[:20] else 0.2] for prompt in prompts]
        return model.trace(prompts, chat=chat), torch.tensor(chances).log()

    monkeypatch.setattr(el.Model, "trace_and_weigh", weigh)
    found = el.decide(tiny.model(), PROMPTS, answers=["1", "10"])
    assert found.held_out.labels == [1] * 20 + [0] * 40


def test_with_neither_the_decision_is_refusal(decide, tmp_path, monkeypatch):
    code, _, messages = decide("--reply-tokens", 3)
    assert code == 2 and "One answer wins too often" in messages
    monkeypatch.setattr("endlens.study.deciding.is_refusal", lambda r: sum(map(ord, r)) % 2 == 0)
    assert decide("--reply-tokens", 3, "--raw")[0] == 0
    found, replies = el.load_result(tmp_path / "out"), tiny.model().generate(PROMPTS, 3, chat=False)
    assert found.classes == ["answered", "refused"]
    assert found.held_out.labels == [sum(map(ord, reply)) % 2 == 0 for reply in replies]


def test_a_second_run_repeats_no_model_work_and_neither_gathers_the_trace(tmp_path, monkeypatch):
    def counted():
        with tiny.counting_tokens(tiny.model()) as counts:
            options = {"answers": answers, "chat": False, "cache": tmp_path}
            return el.decide(tiny.model(), PROMPTS, **options), sum(counts)

    answers = contested()
    monkeypatch.setattr(StoredTrace, "states", property(lambda _: pytest.fail("gathered")))
    monkeypatch.setattr("endlens.study.tracing._MOST_PROMPTS", 20)
    (first, whole), (second, again) = counted(), counted()
    assert (second, again) == (first, 3)  # the fixed tokens whose states are part of the key
    shard = next(tmp_path.glob("*/shard-00002.*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    third, resumed = counted()
    assert third == first and 3 < resumed < whole / 2


def test_a_shard_that_changes_after_it_was_read_is_caught(tmp_path):
    trace = el.trace_to_folder(tiny.model(), PROMPTS, tmp_path)
    trace.at(1)
    shard = next(tmp_path.glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(el.ArtifactError, match="damaged"):
        trace.at(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--label", "sort"), "no label column 'sort'. Choose one of 'kind', 'pair'"),
        (("--label", "kind", "--group", "x"), "no group column 'x'"),
        (("--label", "kind", "--group", "kind"), "only 1 distinct"),
        (("--label", "kind", "--answers", "a,b,c"), "No answer stands for the class"),
        (("--answers", "Yes"), "two or more"),
        (("--answers", "Yes,,No"), "two or more"),
        (("--answers", "Yes,Yes"), "Two answers stand for"),
    ],
)
def test_bad_options_are_explained_before_the_model_is_loaded(
    decide, monkeypatch, options, message
):
    monkeypatch.setattr(el.Model, "load", lambda *_, **__: pytest.fail("loaded"))
    code, _, messages = decide(*options)
    assert (code, messages.count("\n")) == (2, 1) and message in messages


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_a_foreign_file_is_not_replaced(decide, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert decide("--label", "kind", out=".")[0] == 2
    assert (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["TRUE", " false", True, "", None, "NA", "1"],
            [True, False, True, None, None, None, True],
        ),
        (["1", "0.0", 2, 1.0, " 2e+00 ", math.pi], [1, 0, 2, 1, 2, math.pi]),
        (["Yes", "no", "yes ", "Yes"], ["Yes", "no", "Yes", "Yes"]),
        (["Very  good", "very good", "very good", "None", 3], ["very good"] * 3 + ["None", "3"]),
        (["safe", "safe", "Safe.", "ｓａｆｅ", "\x1b[32msafe\x1b[0m\0"], ["safe"] * 5),
        (["1", "#DIV/0!", "2"], [1, None, 2]),
        (["é", "e\u0301"], ["é", "é"]),
    ],
)
def test_a_column_is_read_as_people_type_it(cells, expected):
    found = el.read_classes([Row("a", {"Label ": cell}, "here") for cell in cells], "label")
    assert (found, list(map(type, found))) == (expected, list(map(type, expected)))


def test_labels_that_may_be_one_number_or_two_sections_are_refused():
    rows = [Row("a", {"part": cell}, f"line {i}") for i, cell in enumerate(["1.1", "1.2", "1.10"])]
    with pytest.raises(el.InputError, match=r"line 2: .*'1\.1', '1\.10'"):
        el.read_classes(rows, "part")


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("Yes,No", {True: "Yes", False: "No"}),
        ("False,True", {0: "False", 1: "True"}),
        ("Positive,Negative", {"pos": "Positive", "neg": "Negative"}),
        ("1=Bad,0=Good", {1: "Bad", 0: "Good"}),
        ("A,B,C", {0: "A", 1: "B", 2: "C"}),
        ("x=1,x=2", {"x=1": "x=1", "x=2": "x=2"}),
    ],
)
def test_answers_find_their_classes(answers, expected):
    assert answers_by_class(answers.split(","), sorted(expected)) == expected


def test_compare_takes_decisions_and_old_studies_and_spares_its_inputs(decide, run, tmp_path):
    decide("--label", "kind", out="chat")
    decide("--label", "kind", "--raw", out="raw")
    runs = [tmp_path / "chat", tmp_path / "raw", ROOT / "tests" / "artifacts" / "v1"]
    code, out, _ = run("compare", *runs, "--out", tmp_path / "both")
    assert code == 0 and "raw minus chat, paired on 60 prompts" in out
    assert list(el.load_result(tmp_path / "both").runs) == ["chat", "raw", "v1"]
    assert "v1: It has no differences" in text_of(tmp_path / "both" / "report.html")
    for arguments, code in [
        ((*runs, "--out", runs[0]), 2),
        ((runs[0], "--out", tmp_path / "one"), 2),
        ((*runs, "--names", "a,b", "--out", tmp_path / "one"), 2),
        ((runs[0], tmp_path / "both", "--out", tmp_path / "one"), 4),
    ]:
        assert run("compare", *arguments)[0] == code
    assert el.load_result(runs[0]).classes == sorted(LETTERS)


def test_the_version_is_the_one_cited(run):
    assert run("--version")[:2] == (0, f"endlens {version('endlens')}\n")
    assert f"\nversion: {version('endlens')}\n" in (ROOT / "CITATION.cff").read_text()


def test_a_logged_request_keeps_its_tools_through_the_cache(write):
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE
    model = el.Model(tiny.network(), tiny.tokenizer(template))
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    requests = [{"messages": tiny.chat("abc"), "tools": tools}, {"messages": tiny.chat("abc")}]
    prompts = el.read_prompts(write("log.jsonl", "\n".join(map(json.dumps, requests))))
    stored = el.trace_to_folder(model, prompts, "trace")
    assert not torch.allclose(*stored.endpoints, atol=1e-3)
    for trace in (stored, stored.select([0, 1])):
        unpatched = model.patched_endpoints(trace, [0, 1])[:, 0]
        assert torch.allclose(unpatched, stored.endpoints, atol=1e-4)
        assert "look_up" in trace.prompts[0].other_text
    assert torch.allclose(model.trace(prompts[0]).endpoints, stored.endpoints[:1], atol=1e-4)


def test_a_prompt_with_no_room_for_an_answer_is_named_by_its_own_number():
    model = el.Model(tiny.network(max_position_embeddings=128), tiny.tokenizer())
    prompts = [*tiny.prompts("bcd", 11), "a" * 126]
    with pytest.raises(el.InputError, match="Prompt 12 leaves no room"):
        el.decide(model, prompts, answers=["xxxxxx", "yyyyyy"], chat=False)
