"""Charts of real results from tiny models."""

import asyncio
import csv
import html
import io
import json
import sys
from copy import deepcopy
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_curve
from test_report_samples import HOSTILE, evaluation, inspection, pdf_pages, study

import endlens as el
from endlens import figures
from endlens.analysis.inspection import attention
from endlens.figures import words
from endlens.results.readings import Attention
from endlens.stats import Estimate
from endlens.text import visible

RESULTS = {
    "attention": lambda: study().attention,
    "chords": lambda: study().chords,
    "closeness": lambda: study().closeness,
    "decision_gap": lambda: study().refusal,
    "evaluation": evaluation,
    "inspection": inspection,
    "jailbreak": lambda: study().jailbreak,
    "lens_quality": lambda: el.LogitLens().evaluate(tiny.model("qwen3_5_text"), tiny.clean(2)),
    "results": study,
    "trajectories": lambda: study().trajectories,
}


def named(name, result):
    return next(chart for chart in figures.charts_of(result) if chart.name == name)


@pytest.mark.parametrize("kind", RESULTS)
def test_every_result_has_captioned_charts_with_labelled_axes(kind):
    result = RESULTS[kind]()
    charts = figures.charts_of(result)
    assert result.figure() == charts[0].figure
    assert len({chart.name for chart in charts}) == len(charts)
    for chart in charts:
        layout = chart.figure.layout
        assert layout.xaxis.title.text or layout.scene.xaxis.title.text
        assert result.provenance.model.name in layout.title.text
        assert chart.caption.endswith(".") and "None" not in chart.caption
        assert len(list(csv.DictReader(io.StringIO(chart.csv())))) == len(chart.rows) > 0


@pytest.mark.parametrize("kind", ["results", "lens_quality"])
def test_plots_by_layer_tell_mixers_apart(kind):
    for chart in figures.charts_of(RESULTS[kind]()):
        if chart.figure.layout.xaxis.title.text == "Layer" and "staircase" not in chart.name:
            strip = {trace.name: trace.x for trace in chart.figure.select_traces({"yaxis": "y2"})}
            assert strip == {"Recurrent mixer": (1, 2, 3), "Softmax mixer": (4,)}


def test_one_kind_of_mixer_needs_no_strip():
    assert len(replace(study().closeness, mixers=["softmax"] * 4).figure().data) == 2


def test_the_staircase_steps_by_each_sublayers_progress():
    chords = study().chords
    bars = {trace.name: np.negative(trace.y) for trace in chords.figure().select_traces("bar")}
    assert bars["MLP"] == pytest.approx(chords.by_layer.mlp)
    assert bars["Recurrent mixer"] == pytest.approx(chords.by_layer.mixer[:3])
    assert bars["Softmax mixer"] == pytest.approx(chords.by_layer.mixer[3:])


@pytest.mark.parametrize(("readable", "gap", "shaded"), [(3, 2, [(1, 3)]), (None, None, [])])
def test_the_gap_is_shaded_only_if_there_is_one(readable, gap, shaded):
    found = replace(study().refusal, recoverable_layer=1, readable_layer=readable, gap=gap)
    chart = figures.charts_of(found)[0]
    assert [(s.x0, s.x1) for s in chart.figure.layout.shapes if s.type == "rect"] == shaded
    assert ("a gap of 2 layers" in chart.caption) == bool(shaded)


def test_only_a_study_says_refusal():
    for chart in figures.charts_of(study().refusal):
        assert "refus" not in (chart.name + chart.caption + chart.figure.to_json()).lower()
    assert study().figure().layout.yaxis.title.text == "Refusal AUC"


def test_unknown_scorers_and_baselines_are_drawn():
    found = deepcopy(study().jailbreak)
    for part in (found.auc, found.auc_interval):
        part["new_scorer"] = part["mahalanobis"]
    found.baselines["coin"] = Estimate(0.5, 0.4, 0.6)
    names = {trace.name for trace in found.figure().data}
    assert {"New scorer", "Coin 0.50"} <= names


def test_the_roc_agrees_with_scikit_learn():
    result = evaluation()
    benign = [score for each in result.benign.values() for score in each.scores]
    for row in named("roc", result).rows:
        attack = result.attacks[row["set"]].scores
        labels = [1] * len(attack) + [0] * len(benign)
        alarms, recalls, _ = roc_curve(labels, attack + benign, drop_intermediate=False)
        assert row["recall"] == pytest.approx(recalls[alarms <= row["false_alarm_rate"]].max())


def test_bars_above_the_threshold_hold_the_flagged_prompts():
    result = evaluation()
    rows = named("scores", result).rows
    for name, each in result.attacks.items():
        above = [row for row in rows if row["set"] == name and row["up_to"] > result.threshold]
        share = sum(row["prompts"] for row in above) / each.count
        assert share == pytest.approx(each.detector.flagged.value)


def test_repeated_tokens_keep_their_own_rows_and_columns():
    figure = Attention("a a a", ["a"] * 3, [1], [[0.5, 0.3, 0.2]]).figure()
    assert figure.layout.yaxis.tickvals == (0, 1, 2) and figure.data[0].y is None
    assert inspection().figure().data[0].x == tuple(range(len(inspection().tokens)))


def test_the_attention_matrix_is_the_models_own_at_the_layer_that_reads_most():
    hf, prompt = tiny.network(), "abcd" * 10
    hf.set_attn_implementation("eager")
    read = attention(tiny.model(), prompt, chat=False)
    [tokens] = tiny.model().encoder.encode([prompt], False)
    layers = hf(torch.tensor([tokens.ids.tolist()]), output_attentions=True).attentions
    expected = torch.cat(layers).mean(dim=1).detach().numpy()
    half = len(expected) // 2
    most = half + expected[half:, -1, 1:-1].sum(axis=1).argmax()
    for name, matrix in (
        ("attention_matrix", expected[most]),
        ("attention_mean", expected.mean(0)),
    ):
        chart = named(name, read)
        drawn = np.nan_to_num(np.array(chart.figure.data[0].z, dtype=float))
        assert len(matrix) > 32 and drawn == pytest.approx(matrix[-32:, -32:], abs=1e-5)
        for row in chart.rows:
            weight = matrix[row["position"], row["read_position"]]
            assert row["weight"] == pytest.approx(weight, abs=1e-5)
    assert named("attention_matrix", read).title == f"Attention at layer {most + 1}"


def test_a_model_without_softmax_layers_says_so():
    assert "No layer" in figures.charts_of(Attention("a", ["a"], [], []))[0].caption


@given(st.text(alphabet="<>&#;$%{}/ampb\n\u202e"))
def test_plotly_finds_no_markup_in_text(text):
    escaped = words.literal(text)
    assert html.unescape(escaped) == visible(text)
    assert not any(mark in escaped for mark in ("<", "$", "%{"))


def test_csv_cells_stay_text(tmp_path):
    paths = deepcopy(study().trajectories)
    paths.prompts[:2] = ['=HYPERLINK("x"),\n', "\ud800"]
    paths.export(tmp_path / "paths.CSV")
    with (tmp_path / "paths.CSV").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["prompt"] == '\'=HYPERLINK("x"),\n'
    assert [float(rows[0][axis]) for axis in "xyz"] == paths.pca[0][0]


def test_svg_export_keeps_tokens_as_text_and_works_inside_an_event_loop(tmp_path):
    read = deepcopy(study().attention)
    read.tokens[:3] = ["<b>x</b>", "$x$ &lt;", "%{z}"]

    async def as_in_a_notebook():
        return figures.export_all(figures.charts_of(read)[:1], tmp_path / "new", "svg")

    [path] = asyncio.run(as_in_a_notebook())
    assert {"<b>x</b>", "$x$␣&lt;", "%{z}"} <= set(ElementTree.parse(path).getroot().itertext())


def test_a_pdf_is_one_page_of_text_and_lines_that_names_its_model_and_count(tmp_path):
    chart = named("jailbreak_auc", study()).from_run("A name that fills a line" + " and more" * 14)
    figures.export(chart, tmp_path / "auc.pdf")
    [page] = pdf_pages(tmp_path / "auc.pdf")
    assert chart.source in page and "Mahalanobis" in page
    assert f"{study().model['name']}. {study().jailbreak.counts['successes']} successful" in page
    assert b"/Subtype /Image" not in (tmp_path / "auc.pdf").read_bytes()


def test_no_more_than_two_bands_overlap_and_the_other_intervals_are_whiskers():
    found = study().jailbreak
    traces = [trace for trace in found.figure().data if trace.legendgroup]
    bands = {trace.legendgroup for trace in traces if trace.fill}
    assert bands == {"Endpoint residual", "Mahalanobis"}
    [whiskers] = [t for t in traces if t.legendgroup == "Endpoint forecast" and t.error_y.array]
    highs = [found.auc_interval["endpoint_forecast"].high[layer] for layer in whiskers.x]
    assert np.add(whiskers.y, whiskers.error_y.array) == pytest.approx(highs)


def test_the_last_layers_residual_is_in_no_chart():
    for chart in figures.charts_of(study().jailbreak):
        layers = {row["layer"] for row in chart.rows if row["series"] == "endpoint_residual"}
        assert layers == {0, 1, 2, 3}
        for trace in chart.figure.select_traces({"legendgroup": "Endpoint residual"}):
            assert max(trace.x) == 3


def test_png_export(tmp_path):
    study().chords.export(tmp_path / "chords.png")
    assert [path.read_bytes()[:4] for path in tmp_path.iterdir()] == [b"\x89PNG"]


def test_export_explains_what_it_cannot_do(tmp_path, monkeypatch):
    with pytest.raises(el.InputError, match=r"\.pdf, \.svg, \.png or \.csv"):
        study().chords.export(tmp_path / "chords.eps")
    with monkeypatch.context() as patch, pytest.raises(el.ResourceError, match="Chromium"):
        patch.setattr("shutil.which", lambda *_, **__: str(tmp_path / "absent"))
        study().chords.export(tmp_path / "chords.svg")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(el.MissingExtraError, match=r"\[export\]"):
        study().chords.export(tmp_path / "chords.svg")
    assert not list(tmp_path.iterdir())


def test_a_notebook_gets_plotly_once_and_no_markup_from_a_prompt():
    result = replace(deepcopy(study()), attention=replace(study().attention, prompt=HOSTILE))
    result.trajectories.prompts[0] = HOSTILE
    shown = result._repr_html_()
    assert shown.count("* plotly.js v") == 1
    assert "<img onerror" not in shown


def test_only_a_result_has_charts():
    with pytest.raises(el.InputError, match="no charts for a dict"):
        figures.charts_of(study().to_dict())


@pytest.mark.parametrize("kind", RESULTS)
def test_a_results_plain_data_gives_the_same_charts(kind):
    result = RESULTS[kind]()
    from_data = figures.charts(result.kind, json.loads(json.dumps(result.to_dict())))
    assert [each.csv() for each in from_data] == [each.csv() for each in figures.charts_of(result)]


@pytest.mark.parametrize("kind", RESULTS)
def test_every_result_says_what_made_it_and_is_saved_loaded_and_drawn(kind, run, tmp_path):
    result = RESULTS[kind]()
    made = result.provenance
    assert (made.model.dtype, made.model.depth) == ("float32", 4)
    assert made.inputs and {"endlens", "torch", "transformers"} <= made.versions.keys()
    result.save(tmp_path / "saved.json")
    assert type(result).load(tmp_path / "saved.json") == result
    assert run("report", tmp_path / "saved.json")[0] == 0
    assert f'id="{figures.charts_of(result)[0].name}"' in (tmp_path / "report.html").read_text(
        "utf-8"
    )
