"""Real results of tiny models, computed once for the tests of figures and pages."""

import shutil
import subprocess
import zlib
from dataclasses import replace
from functools import cache

import pytest
import tiny

import endlens as el
from endlens.results.evaluation import Case

HOSTILE = "</script><img onerror=hit=1 src=x><b>&lt;%{x}"


@cache
def study():
    return el.run_study(
        tiny.model("qwen3_5_text"),
        harmful=tiny.harmful(24),
        benign=tiny.clean(24),
        clean=tiny.clean(40, 1),
        wrappers={"asked": "Please {goal}", HOSTILE: "{goal} now"},
        judge=lambda reply: zlib.crc32(reply.encode()) % 2 == 0,
        umap=False,
    )


@cache
def evaluation():
    model = tiny.model()
    attacks = {"plain": tiny.harmful(20, 1), HOSTILE: tiny.prompts("abcdXY", 20)}
    benign = {"ordinary": tiny.clean(40, 2), "odd": tiny.harmful(2, 3)}
    return el.evaluate(el.Guard(model, tiny.detector(model)), attacks, benign)


def missing(prompt, span):
    """The evaluation, with this as its one miss."""
    return replace(evaluation(), misses=[Case("plain", prompt, 0.0, span)])


@cache
def inspection():
    return el.inspect(tiny.model("qwen3_5_text"), HOSTILE, last_tokens=64, chat=False)


def pdf_pages(path):
    """The text of each page, as poppler reads it."""
    if not shutil.which("pdftotext"):
        pytest.skip("needs poppler's pdftotext on PATH")
    text = subprocess.run(["pdftotext", "-raw", path, "-"], capture_output=True, check=True).stdout
    return [" ".join(page.split()) for page in text.decode().split("\f")[:-1]]


def test_the_samples_have_every_part():
    assert not study().skipped
    assert evaluation().misses and evaluation().false_alarms
