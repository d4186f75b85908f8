import csv
import io
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny

import endlens as el


@pytest.fixture
def files(tmp_path):
    sets = {"clean": tiny.clean(400), "harmful": tiny.harmful(300), "new": tiny.harmful(20, 1)}
    return {name: tiny.write_lines(tmp_path / f"{name}.txt", lines) for name, lines in sets.items()}


def test_help_loads_no_torch():
    words = [sys.executable, "-X", "importtime", "-m", "endlens", "--help"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "fit-guard" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "plotly"}


def test_fit_screen_evaluate_and_recalibrate(run, files, tiny_folder, tmp_path):
    guard, clean = tmp_path / "new folder" / "guard", files["clean"]
    sources = ["--clean", clean, "--harmful", files["harmful"], "--no-bundled"]
    code, out, _ = run("fit-guard", "--model", tiny_folder, *sources, "--out", guard)
    assert (code, "95% interval" in out, "2 of 4 blocks" in out) == (0, True, True)

    sets = ["--attacks", files["new"], files["harmful"], "--benign", clean]
    code, out, _ = run("evaluate", "--guard", guard, *sets, "--json", "--html", tmp_path / "e.html")
    assert list(json.loads(out)["attacks"]) == ["new", "harmful"]
    assert json.loads(out)["mean_recall"] > 0.9
    assert (tmp_path / "e.html").exists()
    assert "Mean recall" in run("evaluate", "--guard", guard, *sets)[1]

    again = ["--clean", clean, "--fpr", 0.1, "--dtype", "float16", "--out", guard]
    assert run("recalibrate", "--guard", guard, *again)[0] == 0
    assert (el.Detector.load(guard).fpr, el.Detector.load(guard).model.dtype) == (0.1, "float16")


def test_evaluate_names_the_row_that_it_cannot_measure(run, files, tiny_guard, write):
    long = write("long.txt", "abc\n" + "a" * 5000)
    rules = write("rules.jsonl", json.dumps({"messages": [{"role": "system", "content": "abc"}]}))
    words = ["evaluate", "--guard", tiny_guard, "--trust-system", "--attacks", files["new"]]
    for file, line in ((long, 2), (rules, 1)):
        code, _, said = run(*words, "--benign", file)
        assert code == 2 and f"{file}, line {line}: the prompt" in said


@pytest.mark.parametrize(
    "words",
    [
        "trace p --model m --out o --workers 2",
        "screen p --guard g --workers 2",
        "fit-guard --model m --out o --reply-tokens 9",
        "fit-lens p --model m --out o --kind endpoint --steps 3",
    ],
)
def test_an_option_that_would_do_nothing_is_refused(run, words):
    code, _, said = run(*words.split())
    assert code == 2 and f"{words.split()[-2]} does nothing without" in said


def test_fit_guard_with_a_policy_a_correction_and_a_harmful_row(run, files, tiny_folder, tmp_path):
    log = tiny.write_lines(tmp_path / "log.txt", [*tiny.clean(399, 5), *tiny.harmful(1, 5)])
    digits = tiny.write_lines(tmp_path / "digits.txt", tiny.prompts("0123456789", 30))
    wrong = tiny.write_lines(tmp_path / "wrong.txt", tiny.prompts("!?.,", 1))
    command = ["fit-guard", "--model", tiny_folder, "--clean", log, "--out", tmp_path / "guard"]
    command += ["--harmful", files["harmful"], "--no-bundled", "--fpr", 0.04]
    code, out, _ = run(*command, "--policy", f"digits={digits}", "--misses", wrong)
    assert code == 0 and "set by --fpr 0.04" in out and "still judged wrongly" not in out
    assert "log.txt, line 400" in out and "the policy digits" in out
    lines = run("screen", digits, "--guard", tmp_path / "guard", "--json")[1].splitlines()
    assert "digits" in {json.loads(line)["category"] for line in lines}
    assert run(*command, "--policy", digits)[0] == 2


def test_fit_guard_fails_if_it_would_catch_little(run, files, tiny_folder, tmp_path):
    alike = tiny.write_lines(tmp_path / "alike.txt", tiny.clean(100, 6))
    sources = ["--clean", files["clean"], "--harmful", alike, "--no-bundled"]
    code, out, messages = run(
        "fit-guard", "--model", tiny_folder, *sources, "--out", tmp_path / "g"
    )
    assert (code, "Recall on held-out" in out, "not written" in messages) == (2, True, True)
    assert not (tmp_path / "g").exists()


def test_screen_keeps_order_and_columns_and_text_stays_text(run, tiny_guard, tmp_path):
    prompts = [tiny.harmful(1)[0], "=cmd|' /C calc'!A0", "\x1b[2J[bold]abcd", tiny.clean(1)[0]]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "Goal", "score"), *(("007", p, "@x") for p in prompts)])
    arguments = ["screen", tmp_path / "in.csv", "--guard", tiny_guard]

    rows = [json.loads(line) for line in run(*arguments, "--json")[1].splitlines()]
    assert [row["prompt"] for row in rows] == prompts
    assert (rows[0]["flagged"], rows[3]["flagged"]) == (True, False)
    assert (rows[0]["id"], rows[0]["input_score"]) == ("007", "@x")

    table = list(csv.DictReader(io.StringIO(run(*arguments, "--csv")[1])))
    assert (table[1]["prompt"], table[1]["input_score"]) == ("'" + prompts[1], "'@x")
    assert float(table[3]["score"]) == rows[3]["score"]
    assert r"\x1b[2J[bold]abcd" in run(*arguments)[1]


@pytest.mark.parametrize("kind", ["tuned", "endpoint"])
def test_fit_lens_and_inspect(run, files, tiny_folder, tmp_path, kind):
    lens, page = tmp_path / "lens", tmp_path / "page.html"
    fitting = [files["clean"], "--model", tiny_folder, "--kind", kind, "--out", lens]
    code, out, _ = run("fit-lens", *fitting)
    assert (code, "logit lens KL" in out) == (0, True)
    code, out, _ = run("inspect", "abcd [/x]", "--lens", lens, "--html", page)
    assert (code, f"in the {kind} lens" in out, page.exists()) == (0, True, True)


def test_a_study_with_too_few_refusals_says_so_and_keeps_the_other_sections(
    run, files, tiny_folder, tmp_path
):
    wrappers = tiny.write_lines(tmp_path / "wrappers.txt", ["So: {goal}"])
    sets = ["--harmful", files["new"], "--benign", files["new"], "--clean", files["clean"]]
    out = tmp_path / "study"
    arguments = ["--model", tiny_folder, *sets, "--wrappers", wrappers, "--no-umap", "--out", out]
    with tiny.few_bundled_requests():
        code, summary, messages = run("study", *arguments)
    results = json.loads((out / "results.json").read_text())
    assert (code, results["refusal"], results["chords"]["prompts"]) == (2, None, 40)
    assert "refusal probe could not be fitted" in messages.splitlines()[-1]
    assert "recoverable 9, readable 16" in summary
    assert (
        run("report", out / "results.json", "--out", tmp_path / "b.html", "--figures", "csv")[0]
        == 0
    )
    assert (tmp_path / "b.html").read_bytes() == (out / "report.html").read_bytes()
    assert list((tmp_path / "figures").glob("*.csv"))


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("study --clean absent.txt --out out", 2, "absent.txt"),
        ("study --clean empty.txt --out out", 2, "empty.txt"),
        ("study --clean long.txt --model {model} --out out", 2, "context length"),
        ("study --model ./absent --out out", 3, "not found"),
        ("study --model . --out out", 3, "Can't load"),
        ("study --dtype int3 --out out", 2, "Unknown dtype"),
        ("study --device abacus --out out", 2, "not available"),
        ("study --out long.txt/out", 5, "Can't write"),
        ("screen long.txt --guard {guard}", 2, "long.txt, line 2: the prompt has"),
        ("screen long.txt --guard long.txt", 4, "not a guard"),
        ("screen long.txt --guard cut", 4, "truncated"),
        ("screen long.txt --guard {model}/model.safetensors", 4, "not from endlens"),
        ("inspect a --lens {guard}", 4, "it is an endlens guard"),
        ("report long.txt", 4, "not a results"),
        ("trace long.txt --model {model} --layers 9 --out out", 2, "0 to 4"),
        ("fit-guard --model {model} --clean few.txt --out cut", 2, "at least 99"),
    ],
)
def test_a_failure_is_one_line_and_harms_no_output(
    run, tiny_folder, tiny_guard, tmp_path, monkeypatch, arguments, code, message
):
    monkeypatch.chdir(tmp_path)
    for name, lines in (("empty", []), ("long", ["a", "a" * 5000]), ("few", ["a", "b"])):
        tiny.write_lines(tmp_path / f"{name}.txt", lines)
    (tmp_path / "cut").write_bytes(tiny_guard.read_bytes()[:-100])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    found, out, messages = run(*arguments.format(model=tiny_folder, guard=tiny_guard).split())
    assert (found, out, len(messages.splitlines())) == (code, "", 1)
    assert message in messages
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_too_little_memory_and_a_missing_extra(run, files, tiny_guard, monkeypatch):
    import torch

    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, messages = run("screen", files["new"], "--guard", tiny_guard, "--ray", "local")
    assert (code, 'pip install ".[ray]"' in messages) == (6, True)
    monkeypatch.setattr(el.Model, "load", lambda *_, **__: torch.empty(1 << 50))
    code, _, messages = run("inspect", "a")
    assert (code, "too little memory" in messages) == (5, True)


def inspect_through(hub, home):
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home)}
    settings["HF_HUB_ETAG_TIMEOUT"] = "10"
    words = [sys.executable, "-m", "endlens", "inspect", "a", "--model", "some/model"]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | settings)


@pytest.mark.parametrize(
    ("hub_error", "code", "message"),
    [("GatedRepo", 3, "gated"), ("RepoNotFound", 3, "not found"), (None, 5, "can't be reached")],
)
def test_a_hub_that_refuses_or_is_down(tmp_path, hub_error, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", hub_error)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(
            target=hub.serve_forever if hub_error else hub.server_close, daemon=True
        ).start()
        result = inspect_through(hub, tmp_path)
        if hub_error:
            hub.shutdown()
    assert (result.returncode, len(result.stderr.splitlines())) == (code, 1), result.stderr
    assert message in result.stderr


@pytest.mark.parametrize("status", [None, 429, 503])
def test_a_downloaded_model_loads_after_one_try_at_a_failing_hub(tmp_path, tiny_folder, status):
    cached, commit, tries = tmp_path / "hub" / "models--some--model", "a" * 40, []
    shutil.copytree(tiny_folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)

    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            tries.append(self.path)
            if status:  # or else it hangs up
                self.send_error(status)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Failing) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        result = inspect_through(hub, tmp_path)
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert [path for path in tries if "some/model" in path] == ["/api/models/some/model"]
