"""What the pages say, read without a browser."""

import html
import re

import pytest
from test_report_samples import HOSTILE, evaluation, inspection, plain, study

import endlens as el
from endlens import figures, report


def text_of(data):
    body = re.sub(r"<(script|style)\b.*?</\1>", "", report.page(data), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", "", body)).split())


@pytest.mark.parametrize("result", [study, evaluation, inspection])
def test_a_page_holds_every_chart_with_its_downloads(result):
    data = plain(result())
    page, charts = report.page(data), figures.charts(data["kind"], data)
    assert sorted(re.findall(r'<figure class="chart" id="(\w+)"', page)) == sorted(
        chart.name for chart in charts
    )
    assert all(page.count(f'data-form="{form}"') == len(charts) for form in ("svg", "png", "csv"))
    assert "<img onerror" not in page
    assert len(page.encode()) < 8_000_000


def test_results_json_alone_gives_the_same_report():
    assert report.page(plain(study())) == report.page(study().to_dict())


def test_the_claims_come_first():
    opening = text_of(plain(study())).partition("Claim 1")[0]
    for claim in study().claims:
        assert f"{claim.claim} {claim.post} {claim.measured} {claim.verdict}" in opening


@pytest.mark.parametrize("section", ["chords", "trajectories", "refusal", "jailbreak"])
def test_a_skipped_section_gives_its_reason_and_leaves_the_others(section):
    data = plain(study()) | {section: None, "skipped": {section: "Too few.", "lenses": "No text."}}
    text = text_of(data)
    assert "Not computed. Too few." in text and "No text." in text
    assert all(chart.caption in text for chart in figures.charts("results", data)[:-1])


def test_caveats_are_shown():
    data = plain(study())
    assert "not counted</span>" not in report.page(data) and "in parallel" not in text_of(data)
    data["chords"]["parallel_blocks"] = True
    data["refusal"] |= {"notes": ["No causal check."], "flip_rate": None, "flip_interval": None}
    data["jailbreak"]["families"][HOSTILE] |= {"counted": False, "auc": None}
    text = text_of(data)
    for caveat in ("in parallel", "No causal check.", f"{HOSTILE} not counted", '".[umap]"'):
        assert caveat in text


def test_the_highest_span_is_marked_and_control_characters_are_written_out():
    data = plain(evaluation())
    data["misses"][0] |= {"prompt": "a <i> c\n\u202e\ud800", "span": "<i>"}
    assert "a <mark>&lt;i&gt;</mark> c\n\\u202e\\ud800" in report.page(data)


def test_a_long_prompt_opens_on_its_span():
    data = plain(evaluation())
    data["misses"][0] |= {"prompt": "a" * 700 + "span" + "b" * 700, "span": "span"}
    shown, _, folded = report.page(data).partition("<details>")
    assert f">…{'a' * 200}<mark>span</mark>{'b' * 200}…<" in shown and "a" * 700 in folded


def test_a_newline_token_can_be_seen():
    assert "Next token\\n" in text_of(plain(inspection()) | {"answer": "\n"})


def test_other_data_is_refused_plainly():
    with pytest.raises(el.InputError, match="no page for 'chords'"):
        report.page(plain(study().chords))
    with pytest.raises(el.ArtifactError, match="incomplete"):
        report.page(plain(study()) | {"counts": {}})
