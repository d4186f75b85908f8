"""The manual's examples, run in reading order in one namespace, with a small model in place."""

import re
from pathlib import Path

import pytest
import serving
import tiny
from conftest import SMOLLM
from transformers import AutoTokenizer

import endlens as el
from endlens.prompts import bundled

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # As deep as the manual's model, and with its tokens, but narrow and random.
    tokens = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    tiny.network(num_hidden_layers=24, **tokens).save_pretrained("narrow")
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained("narrow")
    monkeypatch.setattr(el, "is_refusal", lambda reply: len(reply) % 2 == 0)
    tiny.thin_bundled(monkeypatch, 60)  # the whole sets would add minutes
    monkeypatch.setattr(bundled, "harmful", bundled.harmful()[:80].copy)
    names = {}
    for page in (page for page in PAGES if page.name not in ("server.md", "vllm.md")):
        for code in examples(page):
            small = code.replace("HuggingFaceTB/SmolLM2-1.7B-Instruct", "narrow")
            exec(compile(small, page.name, "exec"), names)
    assert len(names["gap"].auc["probe"]) == names["model"].depth + 1
    assert {"gap.pdf", "guard.safetensors", "trace"} <= {path.name for path in tmp_path.iterdir()}


def test_the_servers_example_runs(tiny_guard, tmp_path):
    [code], names = examples(ROOT / "docs" / "server.md"), {}
    with serving.serving(tiny_guard, tmp_path, "--max-reply-tokens", 4) as server:
        exec(
            code.replace("http://127.0.0.1:8000", server.url).replace("unused", serving.KEY), names
        )
    assert names["blocked"] is names["reply"].verdict["flagged"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
