"""Releases wrote the files in tests/artifacts. They must keep opening: never remake them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import endlens as el
from endlens import artifacts, writing

V1 = Path(__file__).parent / "artifacts" / "v1"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def model():
    return el.Model.load(V1 / "model", dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def expected():
    return json.loads((V1 / "expected.json").read_text())


def test_a_version_1_trace_opens(model, expected):
    trace = el.Trace.load(V1 / "trace")
    again = model.trace(expected["prompts"], sublayers=True)
    assert list(trace.prompts) == expected["prompts"]
    assert trace.model.weights == again.model.weights
    assert torch.allclose(trace.states, again.states, atol=1e-4)
    assert torch.allclose(trace.mid, again.mid, atol=1e-4)


def test_an_unfinished_version_1_trace_resumes(model, expected, tmp_path):
    shutil.copy(V1 / "trace" / "manifest.json", tmp_path)
    trace = el.trace_to_folder(model, expected["prompts"], tmp_path, sublayers=True)
    assert torch.allclose(trace.states, el.Trace.load(V1 / "trace").states, atol=1e-4)


def test_changed_fields_are_caught_without_a_digest_of_their_own(tmp_path):
    shutil.copy(V1 / "trace" / "manifest.json", tmp_path)
    name = "shard-00000.safetensors"
    (tmp_path / name).write_bytes((V1 / "trace" / name).read_bytes().replace(b"last", b"lost"))
    with pytest.raises(el.ArtifactError, match=name):
        el.Trace.load(tmp_path)


@pytest.mark.parametrize("kind", ["logit", "tuned", "endpoint"])
def test_a_version_1_lens_opens(model, expected, kind):
    quality = el.load_lens(V1 / f"{kind}.lens.safetensors").evaluate(model, expected["prompts"])
    assert quality.kl == pytest.approx(expected["kl"][kind], abs=1e-4)


@pytest.mark.parametrize(
    "scorer", ["harm_probe", "endpoint_residual", "endpoint_forecast", "mahalanobis"]
)
def test_a_version_1_guard_opens(expected, scorer):
    guard = el.Guard.load(V1 / f"{scorer}.guard.safetensors", model=V1 / "model", device="cpu")
    scores = [verdict.score for verdict in guard.screen(expected["prompts"])]
    assert scores == pytest.approx(expected["scores"][scorer], abs=1e-2)
    assert guard.detector.calibration.threshold == expected["thresholds"][scorer]


def test_a_version_2_guard_opens():
    expected = json.loads((V1.parent / "v2" / "expected.json").read_text())
    guard = el.Guard.load(V1.parent / "v2" / "harm_probe.guard.safetensors", model=V1 / "model")
    verdicts = guard.screen(expected["prompts"])
    assert [verdict.score for verdict in verdicts] == pytest.approx(expected["scores"], abs=1e-2)
    assert [verdict.category for verdict in verdicts] == expected["categories"]


def test_a_version_2_decision_and_its_probe_open(model, run, tmp_path):
    folder = V1.with_name("v2")
    found, probe = (
        el.load_result(folder / "decision.json"),
        el.Probe.load(folder / "probe.safetensors"),
    )
    assert (found.classes, found.recoverable_layer, probe.layer) == (["high", "low"], 1, 2)
    trace = model.trace(["abcd efgh", "QRST UVWX"])
    assert torch.allclose(probe.score(trace), found.probe(2).score(trace))
    assert (probe.score(trace) > 0).tolist() == [True, False]
    assert run("compare", folder / "decision.json", V1, "--out", tmp_path)[0] == 0
    assert run("report", folder / "decision.json", "--out", tmp_path / "page.html")[0] == 0


def test_the_samples_of_replies_and_causes_open(model, run, tmp_path):
    folder = V1.with_name("v2")
    stored = el.Trace.load(folder / "replies")
    again, texts = model.trace_and_generate(stored.prompts, 4, positions="reply")
    assert [reply.text for reply in stored.replies] == texts and stored.tokens == again.tokens
    assert torch.allclose(stored.states, again.states, atol=1e-3)
    for name in ("over_reply", "patching_map", "direction_response"):
        path = folder / f"{name}.json"
        saved, loaded = json.loads(path.read_text()), el.load_result(path).to_dict()
        assert json.loads(json.dumps(loaded)) == {key: saved.get(key) for key in loaded}
        assert run("report", path, "--out", tmp_path / f"{name}.html")[0] == 0
    rule = el.load_result(folder / "over_reply.json").reply.stop.rule
    assert (rule.answers, rule.probe.array.shape) == (["X", "Y"], (33,))


def test_version_1_results_are_drawn_without_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from endlens.cli import main; main()"
    arguments = ["report", V1 / "results.json", "--out", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    data = json.loads((V1 / "results.json").read_text())
    assert all(claim["claim"] in page for claim in data["claims"])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data.pop("claims"), "'claims'"),
        (lambda data: data.update(kind={}), "not a results file"),
        (lambda data: data["closeness"]["ratio"].update(low="x"), "'closeness.ratio.low'"),
        (lambda data: data["counts"].clear(), "harmful_refused"),
        (lambda data: data["refusal"]["auc"].pop("probe"), "probe"),
        (lambda data: data["chords"]["left"].pop(), "incomplete"),
    ],
)
def test_damaged_results_are_refused_in_one_line(run, tmp_path, damage, named):
    data = json.loads((V1 / "results.json").read_text())
    damage(data)
    (tmp_path / "results.json").write_text(json.dumps(data))
    code, _, messages = run("report", tmp_path / "results.json")
    assert (code, messages.count("\n")) == (4, 1) and named in messages
    assert not (tmp_path / "report.html").exists()


@settings(max_examples=40)
@given(
    st.sampled_from(["guard", "lens", "shard"]),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    JSON,
    st.floats(0, 1, exclude_max=True),
)
def test_a_file_comes_back_whole_or_not_at_all(tmp_path_factory, kind, shape, dtype, value, place):
    path, tensor = tmp_path_factory.mktemp("file") / "file", torch.randn(shape).to(dtype)
    artifacts.save(path, kind, {"t": tensor}, {"value": value})
    tensors, fields = artifacts.load(path, kind)
    assert (tensors["t"].dtype, fields["value"]) == (dtype, value)
    assert torch.equal(tensors["t"], tensor)

    data = bytearray(path.read_bytes())
    at = int(place * len(data))
    data[at] ^= 1
    for number, spoiled in enumerate((data, data[:at])):
        path.with_name(str(number)).write_bytes(spoiled)
        with pytest.raises(el.ArtifactError):
            artifacts.load(path.with_name(str(number)), kind)


def test_a_later_format_and_a_pickle_are_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(artifacts.FORMAT_VERSIONS, "lens", 99)
        el.LogitLens().save(tmp_path / "later")
    with pytest.raises(el.ArtifactError, match="Upgrade endlens"):
        el.load_lens(tmp_path / "later")
    torch.save({"weight": torch.zeros(2)}, tmp_path / "pickle")
    with pytest.raises(el.ArtifactError, match="not a lens"):
        el.load_lens(tmp_path / "pickle")


@pytest.mark.parametrize("umask", [0o002, 0o027])
def test_outputs_follow_the_umask(model, tmp_path, umask):
    before = os.umask(umask)
    try:
        el.trace_to_folder(model, ["a"], tmp_path / "trace")
        el.LogitLens().save(tmp_path / "lens")
    finally:
        os.umask(before)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_a_failed_write_leaves_the_old_file(tmp_path):
    writing.write_text(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), writing.replacing(tmp_path / "out") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out": "old"}
