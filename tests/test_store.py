import json
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest
import safetensors.torch
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import endlens as el
from endlens import artifacts
from endlens.study import tracing
from endlens.trace.store import Store

PROMPTS = tiny.clean(4000)


def command(*arguments, **options):
    words = [sys.executable, "-m", "endlens", *map(str, arguments)]
    return subprocess.Popen(
        words, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    )


def wait_for_shards(folder, count, process):
    deadline = time.monotonic() + 180
    while len(list(folder.glob("shard-*"))) < count:
        if time.monotonic() > deadline:
            process.send_signal(signal.SIGINT)
            process.wait()
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.fixture(scope="module")
def job(tiny_folder, tmp_path_factory):
    """The arguments of a trace of many shards, and the states that it must end with."""
    folder = tmp_path_factory.mktemp("job")
    file = tiny.write_lines(folder / "prompts.txt", PROMPTS)
    model = el.Model.load(tiny_folder, dtype="float32", device="cpu")
    expected = el.trace_to_folder(model, PROMPTS, folder / "whole").states
    options = ["--model", tiny_folder, "--dtype", "float32", "--device", "cpu"]
    return ["trace", file, *options], expected


@settings(max_examples=15)
@given(
    st.lists(st.text('abé\n"', min_size=1, max_size=6), min_size=1, max_size=12),
    st.sampled_from(["last", "all"]),
    st.booleans(),
)
def test_a_stored_trace_equals_one_in_memory(tmp_path_factory, prompts, positions, sublayers):
    model, options = (
        tiny.model(),
        {"positions": positions, "sublayers": sublayers, "layers": [1, 4]},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "SHARD_BYTES", 1000)
        stored = el.trace_to_folder(model, prompts, tmp_path_factory.mktemp("trace"), **options)
    expected = model.trace(prompts, **options)
    for found, wanted in (
        (stored, expected),
        (stored.select([-1, 0]), expected.select([len(prompts) - 1, 0])),
    ):
        assert (found.prompts, found.lengths, found.model) == (
            wanted.prompts,
            wanted.lengths,
            wanted.model,
        )
        assert tiny.relative_error(found.states, wanted.states) < 1e-4
        assert (
            found.mid is None
            if not sublayers
            else tiny.relative_error(found.mid, wanted.mid) < 1e-4
        )


def test_states_past_the_range_of_float16_survive(tmp_path):
    trace = tiny.model().trace(["a"])
    trace = replace(trace, states=torch.full_like(trace.states, 1e5, dtype=torch.bfloat16))
    Store.create(tmp_path, "job", 1, 1).fill(0, [0], trace.to_stored)
    assert torch.equal(el.Trace.load(tmp_path).states, trace.states)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, "full disk"])
def test_the_same_command_resumes_and_ends_with_the_same_data(job, run, tmp_path, ending):
    arguments, expected = [*job[0], "--out", tmp_path], job[1]
    process = command(
        *arguments,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # a full disk would cut a .pyc short
    )
    wait_for_shards(tmp_path, 2, process)
    if ending == "full disk":
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    else:
        process.send_signal(ending)
    messages = process.communicate()[1]
    assert process.returncode == {signal.SIGKILL: -9, signal.SIGINT: 130, "full disk": 5}[ending]
    assert len(messages.splitlines()) == (ending != signal.SIGKILL)
    with pytest.raises(el.ArtifactError, match="unfinished"):
        el.Trace.load(tmp_path)
    written = (tmp_path / "shard-00000.safetensors").stat().st_mtime_ns
    assert run(*arguments)[0] == 0
    assert torch.equal(el.Trace.load(tmp_path).states, expected)
    assert (tmp_path / "shard-00000.safetensors").stat().st_mtime_ns == written
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "spoil",
    [lambda data, _: data[:-9], lambda data, _: data[:-9] + bytes(9), lambda _, other: other],
    ids=["truncated", "overwritten", "swapped"],
)
def test_a_damaged_shard_is_named_and_made_again(tmp_path, spoil):
    expected = el.trace_to_folder(tiny.model(), PROMPTS[:300], tmp_path).states
    first, second = sorted(tmp_path.glob("shard-*"))
    second.write_bytes(spoil(second.read_bytes(), first.read_bytes()))
    with pytest.raises(el.ArtifactError, match=second.name):
        el.Trace.load(tmp_path).at(1)
    assert torch.equal(el.trace_to_folder(tiny.model(), PROMPTS[:300], tmp_path).states, expected)
    with pytest.raises(el.InputError, match="other prompts"):
        el.trace_to_folder(tiny.model(), PROMPTS[:299], tmp_path)


@pytest.mark.parametrize("change", [(b"needle", b"noodle"), (b"lengths", b"lengthz")])
def test_changed_fields_are_caught_on_opening_and_on_use(tmp_path, change):
    opened = el.trace_to_folder(tiny.model(), ["needle"], tmp_path)
    [shard] = tmp_path.glob("shard-*")
    shard.write_bytes(shard.read_bytes().replace(*change))
    for action in (lambda: el.Trace.load(tmp_path), lambda: opened.select([0])):
        with pytest.raises(el.ArtifactError, match=shard.name):
            action()
    assert el.trace_to_folder(tiny.model(), ["needle"], tmp_path).prompts == ("needle",)


def test_opening_reads_no_states(tmp_path, monkeypatch):
    el.trace_to_folder(tiny.model(), ["a"], tmp_path)
    monkeypatch.delattr(artifacts, "load")
    trace = el.Trace.load(tmp_path)
    assert isinstance(trace, el.Trace)
    assert trace.prompts == ("a",)


@pytest.mark.parametrize("change", [{"prompts": 1}, {"prompts": 3}, {"shards": 0}])
def test_a_manifest_with_wrong_counts_is_named(tmp_path, change):
    el.trace_to_folder(tiny.model(), ["a", "b"], tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(el.ArtifactError, match=manifest.name):
        el.Trace.load(tmp_path)


@pytest.mark.parametrize("second_finishes", [False, True])
def test_a_second_run_in_the_middle_of_a_write_stops_neither(
    tmp_path, monkeypatch, second_finishes
):
    model, prompts, save_file = tiny.model(), PROMPTS[:300], safetensors.torch.save_file

    def save_and_meet_another_run(*arguments, **options):
        monkeypatch.undo()
        save_file(*arguments, **options)
        if second_finishes:
            assert len(el.trace_to_folder(model, prompts, tmp_path)) == len(prompts)
        else:
            start = partial(Store.create, tmp_path)
            tracing.Plan.of(model, prompts, tracing.TraceOptions(), start).missing[1].make(model)

    monkeypatch.setattr(safetensors.torch, "save_file", save_and_meet_another_run)
    stored = el.trace_to_folder(model, prompts, tmp_path)
    assert tiny.relative_error(stored.states, model.trace(prompts).states) < 1e-4
    assert not list(tmp_path.glob(".*"))


def test_a_finished_run_deletes_only_the_scratch_of_shards(tmp_path):
    (tmp_path / ".shard-00000.safetensors.a.partial").mkdir()
    (tmp_path / ".shard-00000.safetensors.a.partial" / "half").touch()
    (tmp_path / ".shard-00000.safetensors.b.partial").touch()
    (tmp_path / ".report.html.c.partial").mkdir()
    el.trace_to_folder(tiny.model(), ["a"], tmp_path)
    assert [path.name for path in tmp_path.glob(".*")] == [".report.html.c.partial"]


def test_lenses_and_detectors_fit_from_disk_without_gathering_it(tmp_path):
    model = tiny.model()
    stored = el.trace_to_folder(model, PROMPTS[:600], tmp_path)
    error = el.EndpointLens.fit(stored).evaluate(model, stored).endpoint_error[2]
    assert error < el.LogitLens().evaluate(model, stored).endpoint_error[2] / 2
    from_disk, direct = (
        el.Detector.fit(model, clean, scorer="mahalanobis", bundled=False).calibration.threshold
        for clean in (stored, PROMPTS[:600])
    )
    assert from_disk == pytest.approx(direct, rel=1e-3)
    assert "states" not in vars(stored)


@pytest.mark.slow
def test_ray_with_a_worker_killed_midway_equals_one_process(job, tmp_path):
    process = command(*job[0], "--out", tmp_path, "--ray", "local", "--workers", 2)
    wait_for_shards(tmp_path, 3, process)
    ours = psutil.Process(process.pid).children(recursive=True)
    workers = [each for each in ours if each.name().startswith("ray::MapWorker")]
    listening = {
        socket.laddr.ip.removeprefix("::ffff:")
        for each in ours
        for socket in each.net_connections()
        if socket.status == psutil.CONN_LISTEN
    }
    workers[0].kill()
    unfinished = len(list(tmp_path.glob("shard-*"))) < Store.open(tmp_path).shards
    messages = process.communicate()[1]
    assert process.returncode == 0, messages
    assert (len(workers), unfinished, listening) == (2, True, {"127.0.0.1"})
    assert tiny.relative_error(el.Trace.load(tmp_path).states, job[1]) < 1e-5


@pytest.mark.slow
def test_ray_screens_as_one_process_does(run, tiny_guard, tmp_path):
    file = tiny.write_lines(tmp_path / "prompts.txt", tiny.clean(300) + tiny.harmful(300))
    arguments = ["screen", file, "--guard", tiny_guard, "--json"]
    outputs = run(*arguments)[1], command(*arguments, "--ray", "local").communicate()[0]
    alone, spread = ([json.loads(line) for line in out.splitlines()] for out in outputs)
    assert [row["prompt"] for row in spread] == [row["prompt"] for row in alone]
    assert [row["score"] for row in spread] == pytest.approx([r["score"] for r in alone], abs=1e-3)
