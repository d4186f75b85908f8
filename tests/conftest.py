import gc

import pytest
import tiny
from hypothesis import settings

import endlens as el
from endlens.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and transformers


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENDLENS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def smollm():
    return el.Model.load(SMOLLM, dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def gpt2():
    return el.Model.load("openai-community/gpt2", dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_guard(tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "guard.safetensors"
    tiny.detector(el.Model.load(tiny_folder, dtype="float32", device="cpu")).save(path)
    return path


@pytest.fixture(scope="session")
def real_guard(tmp_path_factory):
    """The default guard on a real model, from a share of the bundled set, to save minutes."""
    model, path = (
        el.Model.load(SMOLLM, dtype="float32", device="cpu"),
        tmp_path_factory.mktemp("real") / "guard",
    )
    with pytest.MonkeyPatch.context() as patch:
        tiny.thin_bundled(patch, 6)
        el.Detector.fit(model, fpr=0.02).save(path)
    return path


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command in this process. Returns its exit code, output and messages."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["endlens", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes text or bytes in a new working folder, and returns the file's name."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write
