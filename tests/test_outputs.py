"""What commands replace, and what they leave alone."""

import csv
import io
import os
import shutil
import sys
from pathlib import Path

import pytest
import typer

import endlens as el
from endlens import writing
from endlens.cli import app, main, outputs
from endlens.errors import InputError, ResourceError

SAMPLES = Path(__file__).parent / "artifacts"
WRITERS = [
    "fit-guard --model model --clean p.txt --out",
    "recalibrate --guard guard --clean p.txt --out",
    "set-threshold --guard guard --threshold 1 --out",
    "fit-lens p.txt --model model --out",
    "evaluate --guard guard --attacks p.txt --benign p.txt --html",
    "inspect a --model model --html",
    "report results.json --out",
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, write):
    shutil.copytree(SAMPLES / "v1" / "model", tmp_path / "model")
    shutil.copy(SAMPLES / "v1" / "results.json", tmp_path)
    shutil.copy(SAMPLES / "v2" / "harm_probe.guard.safetensors", tmp_path / "guard")
    write("p.txt", "What is endlens?")
    (tmp_path / "link").symlink_to("model/model.safetensors")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


@pytest.mark.parametrize("command", WRITERS)
def test_no_input_weights_or_pipe_is_replaced(run, folder, command):
    before = contents(folder)
    for out in ("p.txt", "results.json", "model/model.safetensors", "link", "pipe"):
        code, _, messages = run(*command.split(), out)
        assert (code, messages.startswith(f"endlens: {out} ")) == (2, True)
    assert contents(folder) == before and (folder / "pipe").is_fifo()


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_a_study_spares_a_foreign_file(run, write, name):
    write(name, '{"tool": "not endlens"}')
    code, _, messages = run("study", "--model", "./absent", "--out", ".")
    assert (code, "that endlens wrote" in messages) == (2, True)


@pytest.mark.parametrize("kind", ["guard", "lens"])
def test_an_earlier_runs_file_is_replaced_only_by_its_own_kind(kind):
    for path in SAMPLES.rglob("*.safetensors"):
        if path.match(f"*.{kind}.safetensors"):
            outputs.require_room(path, kind)
        else:
            with pytest.raises(InputError, match=f"not a {kind} that"):
                outputs.require_room(path, kind)


def test_a_link_is_written_through_and_a_pipe_is_refused(run, folder):
    (folder / "latest.html").symlink_to("pages/first.html")
    for _ in range(2):
        assert run("report", "results.json", "--out", "latest.html")[0] == 0
    assert (folder / "latest.html").is_symlink()
    assert (folder / "pages" / "first.html").read_bytes().startswith(b"<!doctype")
    with pytest.raises(InputError, match="a device, a pipe"):
        writing.write_text("pipe", "text")


@pytest.mark.parametrize(("call", "failing"), [("fsync", 0), ("fsync", 1), ("replace", 1)])
def test_new_results_never_lie_beside_an_old_report(tmp_path, monkeypatch, call, failing):
    outputs.write_folder(el.load_result(SAMPLES / "v1"), tmp_path)
    before, real, calls = contents(tmp_path), getattr(os, call), iter(range(9))

    def fail_once(*arguments):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, fail_once)
    with pytest.raises(ResourceError, match="No space"):
        outputs.write_folder(el.load_result(SAMPLES / "v2" / "decision.json"), tmp_path)
    if call == "fsync":
        assert contents(tmp_path) == before
    else:
        assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_a_write_deletes_what_killed_writers_of_that_file_left(tmp_path):
    for name in (".g[1].abc.partial", ".g[1].old.abc.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "half").touch()
    writing.write_text(tmp_path / "g[1]", "whole")
    assert {path.name for path in tmp_path.iterdir()} == {"g[1]", ".g[1].old.abc.partial"}


def test_two_writers_of_one_file_both_finish(tmp_path):
    with writing.replacing(tmp_path / "out") as scratch:
        scratch.write_text("slow")
        writing.write_text(tmp_path / "out", "quick")
    assert contents(tmp_path) == {tmp_path / "out": b"quick"}


def test_every_command_that_reads_prompts_takes_an_encoding(run, write):
    commands = typer.main.get_command(app).commands
    readers = {name for name, c in commands.items() if "column" in {p.name for p in c.params}}
    lines = [
        *("decide p --model m --out o", "trace p --model m --out o", "screen p --guard g"),
        *("fit-lens p --model m --out o", "recalibrate --guard g --clean p --out o"),
        *("evaluate --guard g --attacks p --benign p", "nudge p --probe g --out o"),
        *(f"study --out o --{name} p" for name in ("harmful", "wrappers")),
        *(f"fit-guard --model m --out o --{name} p" for name in ("clean", "harmful", "misses")),
        "fit-guard --model m --out o --policy a=p",
    ]
    assert {line.split()[0] for line in lines} == readers
    write("p", "Why?")
    for line in lines:
        assert "'runes' is unknown" in run(*line.split(), "--encoding", "runes")[2]


@pytest.mark.parametrize("form", [[], ["--csv"]])
def test_standard_output_as_windows_has_it(tiny_guard, write, monkeypatch, form):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n")
    path = write("p.txt", "é 你".encode("gbk"))
    words = ["endlens", "screen", path, "--guard", str(tiny_guard), "--encoding", "gbk", *form]
    monkeypatch.setattr(sys, "argv", words)
    monkeypatch.setattr(sys, "stdout", stdout)
    with pytest.raises(SystemExit, match="0"):
        main()
    written = stdout.buffer.getvalue()
    assert b"\r\r" not in written
    if form:
        assert [row["prompt"] for row in csv.DictReader(written.decode().splitlines())] == ["é 你"]
    else:
        assert written.decode("cp1252").endswith("é \\u4f60\r\n")
