import os

import pytest
import tiny

import endlens as el
from endlens.study import cache

PROMPTS = tiny.clean(500)


def replies(folder, limit=2):
    return cache.CachedModel(tiny.model(), folder).trace_and_reply("", PROMPTS, limit, False)


@pytest.fixture
def batches(monkeypatch):
    """The size of each shard that the model is asked to answer."""
    sizes, answer = [], el.Model.writings

    def counting(model, prompts, *arguments, **options):
        sizes.append(len(prompts))
        return answer(model, prompts, *arguments, **options)

    monkeypatch.setattr(el.Model, "writings", counting)
    return sizes


def test_replies_come_in_the_order_given(tmp_path, batches):
    trace, texts = replies(tmp_path)
    assert batches == [256, 244]
    expected, expected_texts = tiny.model().trace_and_generate(PROMPTS, 2)
    assert (trace.prompts, texts) == (expected.prompts, expected_texts)
    assert tiny.relative_error(trace.states, expected.states) < 1e-4
    assert replies(tmp_path, limit=1)[1] != texts


@pytest.mark.parametrize(("name", "redone"), [("shard-00001.*", [244]), ("manifest.json", [])])
@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 20)])
def test_only_what_is_lost_is_made_again(tmp_path, batches, name, redone, spoil):
    first = replies(tmp_path)
    [store] = tmp_path.iterdir()
    spoil(*store.glob(name))
    batches.clear()
    second = replies(tmp_path)
    assert batches == redone
    assert second[1] == first[1]
    assert second[0].states.equal(first[0].states)


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_is_private_even_inside_a_shared_folder(tmp_path, exists):
    folder, before = tmp_path / "cache", os.umask(0)
    try:
        if exists:
            folder.mkdir()
        cached = cache.CachedModel(tiny.model(), folder)
        cached.trace("", ["a"])
        cached.fetch("key", lambda: ({}, {}))
    finally:
        os.umask(before)
    modes = [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())]
    assert modes == [0o777 if exists else 0o700, 0o700, 0o700]


def test_the_key_covers_code_in_subfolders_of_the_model(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name / "model" / "lanes").mkdir(parents=True)
        (tmp_path / name / "model" / "lanes" / "tree.py").write_text(name)
    assert cache._code_digest(tmp_path / "old") != cache._code_digest(tmp_path / "new")
