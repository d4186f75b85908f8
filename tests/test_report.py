"""What the pages say, read without a browser."""

import html
import json
import re
import shlex
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from test_report_samples import HOSTILE, evaluation, finite_gap, inspection, missing, study

import endlens as el
from endlens import figures, report
from endlens.report import opening
from endlens.results.study import Study


@cache
def study_page():
    return report.page(study())


def text_of(result):
    body = re.sub(r"<(script|style)\b.*?</\1>", "", report.page(result), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", body)).split())


@pytest.mark.parametrize("result", [study, evaluation, inspection])
def test_a_page_holds_every_chart_with_its_downloads(result):
    page, charts = report.page(result()), figures.charts_of(result())
    assert sorted(re.findall(r'<figure class="chart" id="(\w+)"', page)) == sorted(
        chart.name for chart in charts
    )
    assert all(page.count(f'data-form="{form}"') == len(charts) for form in ("svg", "png", "csv"))
    assert "<img onerror" not in page
    assert len(page.encode()) < 8_000_000


def test_results_json_alone_gives_the_same_report(tmp_path):
    result = replace(study(), wrappers={"\ud800": "\udfff {goal}"})
    text = json.dumps(result.to_dict())
    (tmp_path / "results.json").write_text(text)
    loaded = Study.load(tmp_path / "results.json")
    assert json.dumps(loaded.to_dict()) == text
    assert report.page(loaded) == report.page(result)


def test_the_opening_gives_each_verdict_and_each_section_its_figures():
    first, _, rest = text_of(study()).partition("Claim 1")
    for topic in opening.topics(study()):
        assert f"{topic.headline} {topic.found} {topic.claims[0].verdict}" in first
    for claim in study().claims:
        assert f"{claim.claim} {claim.post} {claim.measured} {claim.verdict}" in rest


def test_the_report_gives_a_command_that_repeats_its_run(run, tiny_folder, tmp_path):
    page = tmp_path / "my page.html"
    assert run("inspect", "it's <a>  b", "--model", tiny_folder, "--html", page)[0] == 0
    first = page.read_text()
    shown = re.search(r'<p class="command">.*?<code>(.*?)</code>', first).group(1)
    page.unlink()
    assert run(*shlex.split(html.unescape(re.sub("<[^>]+>", "", shown)))[1:])[0] == 0
    assert page.read_text() == first


def test_a_study_with_no_recorded_command_gives_the_nearest():
    old = Study.load(Path(__file__).parent / "artifacts/v1/results.json")
    sources = {"harmful": "my goals.csv", "benign": "bundled", "clean": "given"}
    old = replace(old, seed=3, sources=old.sources | sources | {"wrappers": "bundled"})
    assert "--seed 3 --harmful 'my goals.csv' --clean FILE --out out" in text_of(old)
    typed = replace(study().provenance, command="endlens study --out typed")
    assert typed.command in text_of(replace(study(), provenance=typed))


def test_the_opening_gives_a_doubt_before_the_layers():
    doubted = replace(finite_gap(), notes=["The words alone give the label away. More."])
    [topic] = [
        t for t in opening.topics(replace(study(), refusal=doubted)) if t.section == "refusal"
    ]
    assert topic.found.startswith("The words alone give the label away. Whether")


TERMS = "token layer state mixer MLP chord relation probe AUC recoverable readable gap TF-IDF lead"
PHRASES = ("endpoint residual", "logit lens", "tuned lens", "endpoint lens", "Mahalanobis")


@pytest.mark.parametrize("term", [*TERMS.split(), *PHRASES, "jailbreak", "wrapper", "family"])
def test_a_term_is_defined_where_it_first_appears(term):
    body = study_page().partition("<main>")[2]
    body = re.sub(r"<(script|code)\b.*?</\1>|<(?!dfn>)[^>]+>", " ", body, flags=re.DOTALL)
    first = re.search(rf"(<dfn>)?\b{term}s?\b", body, flags=re.IGNORECASE)
    assert first.group(1), body[first.start() - 80 : first.end()]


@pytest.mark.parametrize("section", ["chords", "trajectories", "refusal", "jailbreak"])
def test_a_skipped_section_gives_its_reason_and_leaves_the_others(section):
    result = replace(
        study(), **{section: None}, skipped={section: "Too few.", "lenses": "No text."}
    )
    text = text_of(result)
    assert "Not computed. Too few." in text and "No text." in text
    assert all(chart.caption in text for chart in figures.charts_of(result)[:-1])


def test_caveats_are_shown():
    result = deepcopy(study())
    assert "not counted</span>" not in report.page(result) and "in parallel" not in text_of(result)
    chords, families = replace(result.chords, parallel_blocks=True), result.jailbreak.families
    refusal = replace(
        result.refusal, notes=["No causal check."], flip_rate=None, flip_interval=None
    )
    families[HOSTILE] = replace(families[HOSTILE], counted=False, auc=None)
    text = text_of(replace(result, chords=chords, refusal=refusal))
    for caveat in ("in parallel", "No causal check.", f"{HOSTILE} not counted", '".[umap]"'):
        assert caveat in text


def test_the_highest_span_is_marked_and_control_characters_are_written_out():
    result = missing("a <i> c\n\u202e\ud800", "<i>")
    assert "a <mark>&lt;i&gt;</mark> c\n\\u202e\\ud800" in report.page(result)


def test_a_long_prompt_opens_on_its_span():
    result = missing("a" * 700 + "span" + "b" * 700, "span")
    shown, _, folded = report.page(result).partition("<details>")
    assert f">…{'a' * 200}<mark>span</mark>{'b' * 200}…<" in shown and "a" * 700 in folded


def test_a_newline_token_can_be_seen():
    assert "Next token\\n" in text_of(replace(inspection(), answer="\n"))


def test_compare_sets_the_studies_verdicts_beside_the_post(run, tmp_path):
    old = replace(study(), claims=study().claims[:4], answer=None)
    study().save(tmp_path / "new.json")
    old.save(tmp_path / "old.json")
    given = [tmp_path / "new.json", tmp_path / "old.json", "--out", tmp_path / "both"]
    assert run("compare", *given)[0] == 0
    compared = el.load_result(tmp_path / "both")
    assert compared.claims == {"new.json": study().claims, "old.json": old.claims}
    text = text_of(compared)
    assert text.count("Not measured") == 3 and study().claims[4].post in text
    code, _, said = run("compare", *given, "--section", "answer")
    assert code == 4 and "old.json holds no decision" in said
