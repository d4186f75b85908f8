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
from endlens.stats import Band, LayerEstimate
from endlens.study.claims import claims

HOSTILE = "</script><img onerror=hit=1 src=x><b>&lt;%{x}"


@cache
@tiny.few_bundled_requests()
def study():
    """A random model gives one answer to every question, so other sections stand in for two."""
    found = el.run_study(
        tiny.model("qwen3_5_text"),
        harmful=tiny.harmful(24),
        benign=tiny.clean(24),
        clean=tiny.clean(40, 1),
        wrappers={"asked": "Please {goal}", HOSTILE: "{goal} now"},
        judge=lambda reply: zlib.crc32(reply.encode()) % 2 == 0,
        umap=False,
    )
    skipped = {k: v for k, v in found.skipped.items() if k not in ("answer", "strict_jailbreak")}
    found = replace(found, answer=found.refusal, strict_jailbreak=found.jailbreak, skipped=skipped)
    return replace(found, claims=claims(found))


def finite_gap():
    """The study's decision, with curves planted to cross at layers 1 and 3."""
    found = study().refusal
    curves = {"probe": [0.5, 0.95, 0.96, 0.97, 0.97], "logit_lens": [0.5, 0.5, 0.6, 0.94, 0.95]}
    bands = {
        key: Band([auc - 0.02 for auc in curve], [auc + 0.02 for auc in curve])
        for key, curve in curves.items()
    }
    layers = {"probe": (1, 1, 2), "decided": (2, 2, 3), "logit_lens": (3, 3, 4)}
    return replace(
        found,
        notes=[],
        auc=found.auc | curves,
        auc_interval=found.auc_interval | bands,
        layers=found.layers | {key: LayerEstimate(*each) for key, each in layers.items()},
        gaps=found.gaps | {"logit_lens": LayerEstimate(2, 1, 3)},
        recoverable_layer=1,
        decided_layer=2,
        readable_layer=3,
        gap=2,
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
