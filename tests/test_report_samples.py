"""Real results of tiny models, computed once for the tests of figures and pages."""

import zlib
from dataclasses import replace
from functools import cache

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


def test_the_samples_have_every_part():
    assert not study().skipped
    assert evaluation().misses and evaluation().false_alarms
