"""The pages in headless Chromium. Each test also fails on a request or a console error."""

import math
import re
import shutil
import subprocess
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from test_report_samples import HOSTILE, finite_gap, inspection, missing, pdf_pages, study

import endlens as el
from endlens import figures, report
from endlens.results.readings import Guess
from endlens.text import visible

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]
DESKTOP = {"viewport": {"width": 1200, "height": 800}}
PHONE = {"viewport": {"width": 375, "height": 740}, "has_touch": True, "is_mobile": True}
PCA = "#trajectories_pca .plot"
PATIENCE_MS = 60_000

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def show(browser, tmp_path):
    path, faults = tmp_path / "page.html", []

    def note_request(request):
        if request.url != path.as_uri() and not request.url.startswith(("data:", "blob:")):
            faults.append(request.url)

    def opened(html, screen=DESKTOP):
        path.write_text(html, encoding="utf-8")
        page = browser.new_context(offline=True, **screen).new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", note_request)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(path.as_uri())
        expect(page.locator(".chart:not([hidden]) .plot:not(.drawn)")).to_have_count(0)
        return page

    yield opened
    for context in browser.contexts:
        assert context.pages[0].evaluate("[window.hit, document.images.length]") == [None, 0]
        context.close()
    assert not faults


def hostile_study():
    paths = deepcopy(study().trajectories)
    paths.prompts[2], paths.top_tokens[2][-1] = HOSTILE, HOSTILE
    # The camera looks at the middle of the box, so this endpoint is easy to find.
    xyz = [[[(-1) ** i, -((-1) ** i), (-1) ** (i // 2)]] * 5 for i in range(8)]
    xyz[2][-1] = [0, 0, 0]
    xyz[5][-1] = [-0.05, 0.1, -0.045]  # straight behind it
    return replace(study(), trajectories=replace(paths, pca=xyz, umap=xyz))


def shown_paths(page):
    script = "plots => plots.map(p => p.data.filter(t => t.z).map(t => t.visible ?? true))"
    panels = page.locator(".flights .plot").evaluate_all(script)
    assert panels[0] == panels[1]
    return [index for index, shown in enumerate(panels[0]) if shown]


def middle_of_scene(page):
    page.locator(PCA).evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box = page.locator(f"{PCA} canvas").first.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] * 0.435


def camera(page):
    """Where it stands once the page has drawn: plotly moves it frame by frame."""
    return page.locator(PCA).evaluate(
        """async plot => {
            for (const _ of Array(5)) await new Promise(requestAnimationFrame);
            return plot._fullLayout.scene._scene.getCamera().eye;
        }"""
    )


def drag_rotates(page, x, y):
    page.mouse.move(x, y)
    before = camera(page)
    page.mouse.down()
    for pixels in (30, 60):
        page.mouse.move(x + pixels, y, steps=2)
        during = camera(page)
    page.mouse.up()
    return during != pytest.approx(before, abs=0.01)


def distance(eye):
    return math.dist([eye[axis] for axis in "xyz"], [0, 0, -0.12])


def touch(page, *strokes):
    """Each finger goes from (x, y) to (x, y), by the browser's own touch input."""
    device = page.context.new_cdp_session(page)
    for share in np.linspace(0, 1, 5):
        places = [np.add(start, share * np.subtract(end, start)) for start, end in strokes]
        points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
        kind = "touchMove" if share else "touchStart"
        device.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_timeout(200)  # a finger that rests starts no fling
    device.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def ranges(plot):
    return plot.evaluate(
        """({_fullLayout: {scene, xaxis, yaxis}}) =>
            (scene ? [scene.xaxis, scene.yaxis, scene.zaxis] : [xaxis, yaxis]).map(a => a.range)"""
    )


def test_a_click_isolates_a_trajectory_and_its_prompt_stays_text(show):
    page = show(report.page(hostile_study()))
    prompt = page.get_by_role("button", name=HOSTILE, exact=True)
    x, y = middle_of_scene(page)
    page.mouse.move(x, y, steps=3)
    hover = page.locator(f"{PCA} .hovertext")
    expect(hover).to_contain_text(f"Logit lens: “{HOSTILE}”")
    expect(hover).to_contain_text(HOSTILE[:39] + "…")
    page.mouse.click(x, y)
    expect(prompt).to_have_attribute("aria-pressed", "true")
    assert shown_paths(page) == [2]

    # On a slow machine, a drag straight after the click's redraw can be lost.
    assert any(drag_rotates(page, x, y) for _ in range(5))
    assert shown_paths(page) == [2]

    page.get_by_role("button", name="All", exact=True).click()
    assert shown_paths(page) == list(range(8))


def test_an_isolated_path_answers_the_pointer_where_another_lay_before_it(show):
    result = hostile_study()
    behind, page = result.trajectories.prompts[5], show(report.page(result))
    prompt, box = page.get_by_role("button", name=behind), ranges(page.locator(PCA))
    prompt.click()
    x, y = middle_of_scene(page)
    page.mouse.move(x, y, steps=3)
    hover = page.locator(f"{PCA} .hovertext")
    expect(hover).to_contain_text(behind)
    expect(hover).to_contain_text(f"Logit lens: “{visible(result.trajectories.top_tokens[5][-1])}”")
    page.mouse.click(x, y)
    camera(page)
    assert shown_paths(page) == [5] and ranges(page.locator(PCA)) == box
    prompt.click()
    assert shown_paths(page) == list(range(8))


def test_the_wheel_scrolls_past_a_3d_panel_and_zooms_only_with_ctrl(show):
    page = show(report.page(study()))
    page.mouse.move(*middle_of_scene(page))
    before, top = camera(page), page.evaluate("scrollY")
    page.mouse.wheel(0, 100)
    page.wait_for_function("top => scrollY == top + 100", arg=top)
    assert camera(page) == pytest.approx(before)

    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    assert distance(camera(page)) < 0.9 * distance(before)
    assert page.evaluate("scrollY") == top + 100
    page.get_by_role("button", name="Reset view").click()
    page.get_by_role("button", name="Zoom out").click()
    assert distance(camera(page)) == pytest.approx(distance(before) / 0.8, rel=0.01)


def test_tabs_legends_and_downloads(show, tmp_path):
    page = show(report.page(replace(study(), trajectories=None)))
    page.get_by_role("button", name="By family").click()
    expect(page.locator("#jailbreak_auc")).to_be_hidden()
    chart = page.locator("#jailbreak_families")
    expect(chart.locator(".drawn")).to_be_visible()

    def download(form):
        with page.expect_download() as started:
            chart.get_by_role("button", name=form).click()
        assert started.value.suggested_filename == f"jailbreak_families.{form.lower()}"
        return started.value.path().read_bytes()

    assert download("PNG").startswith(b"\x89PNG")
    assert download("CSV").decode() == figures.charts_of(study().jailbreak)[2].csv()
    assert b"onerror" in download("SVG") and b"<img" not in download("SVG")
    chart.get_by_role("button", name=HOSTILE).click()
    assert b"onerror" not in download("SVG")

    chart.get_by_role("button", name="PDF").click()
    sheet = page.context.new_page()
    sheet.set_content(page.locator(".sheet").get_attribute("srcdoc"))
    sheet.pdf(path=tmp_path / "figure.pdf", prefer_css_page_size=True)
    [text] = pdf_pages(tmp_path / "figure.pdf")
    assert study().model["name"] in text and "asked" in text and "onerror" not in text


def test_fingers_scroll_rotate_zoom_and_isolate(show):
    page = show(report.page(hostile_study()), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    (x, y), start, box = middle_of_scene(page), camera(page), ranges(page.locator(PCA))
    page.touchscreen.tap(x, y)
    expect(page.locator(".prompts [aria-pressed=true]")).to_have_text(HOSTILE)
    assert camera(page) == pytest.approx(start) and ranges(page.locator(PCA)) == box

    top = page.evaluate("scrollY")
    touch(page, [(x, y), (x + 4, y - 100)])
    assert page.evaluate("scrollY") > top + 50 and camera(page) == pytest.approx(start)

    x, y = middle_of_scene(page)
    touch(page, [(x - 40, y), (x - 80, y)], [(x + 40, y), (x + 80, y)])
    near = camera(page)
    assert distance(near) == pytest.approx(distance(start) / 2, rel=0.02)
    assert near["x"] / near["y"] == pytest.approx(start["x"] / start["y"], rel=0.01)

    touch(page, [(x, y), (x + 100, y)])
    turned = camera(page)
    assert abs(turned["x"] - near["x"]) > 0.3 and turned["z"] == pytest.approx(near["z"], abs=0.01)
    assert shown_paths(page) == [2]


def test_a_finger_reads_a_flat_chart_and_leaves_its_axes(show):
    page = show(report.page(replace(study(), trajectories=None)), PHONE)
    plot = page.locator("#closeness .plot")
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    box, before, top = plot.bounding_box(), ranges(plot), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.touchscreen.tap(x, y)
    expect(plot.locator(".hoverlayer")).to_contain_text("Same relation")
    page.touchscreen.tap(x, y)
    page.touchscreen.tap(x, y)
    touch(page, [(box["x"] + 45, y), (x, y)])
    touch(page, [(x, y), (x, y - 100)])
    assert ranges(plot) == before and page.evaluate("scrollY") > top + 50


def test_a_printed_report_has_every_chart_whole(show, tmp_path):
    wide = np.linspace(0, 1, 33).tolist()
    close = replace(
        study().closeness, mixers=["softmax"] * 32, within_by_layer=wide, between_by_layer=wide
    )
    result, path = replace(hostile_study(), closeness=close), tmp_path / "report.pdf"
    show(report.page(result)).pdf(path=path, format="A4")
    text = " ".join(pdf_pages(path))
    for chart in figures.charts_of(result):  # those behind tabs too
        assert chart.title in text and (chart.figure.layout.yaxis.title.text or "") in text
    assert re.search(r"\b28 32\b", text)

    # A 3D scene is a bitmap. A blank one would lack the violet of the endpoints.
    subprocess.run(["pdfimages", path, tmp_path / "image"], check=True)
    violet = []
    for image in tmp_path.glob("image*.ppm"):
        pixels = np.frombuffer(image.read_bytes().split(b"\n", 3)[3], np.uint8).reshape(-1, 3)
        violet.append((np.abs(pixels - np.array([0x5B, 0x14, 0xB0])).max(axis=1) < 8).sum())
    assert sum(count > 200 for count in violet) == 2


def test_a_printed_heat_map_goes_on_to_its_last_token(show, tmp_path):
    result = deepcopy(inspection())
    result.tokens[0], result.tokens[-1] = "first", "final"
    show(report.page(result)).pdf(path=tmp_path / "lens.pdf", format="A4")
    text = " ".join(pdf_pages(tmp_path / "lens.pdf"))
    assert text.count("Prompt token") == math.ceil(len(result.tokens) / 10) > 1
    assert {"first", "final"} <= set(text.split())


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_finite_gap_is_told_shaded_between_its_layers_and_labelled(show, screen):
    page = show(report.page(replace(study(), refusal=finite_gap(), trajectories=None)), screen)
    expect(page.locator(".findings")).to_contain_text(re.compile("from layer 1, .* from layer 3"))
    chart = page.locator("#refusal_gap")
    expect(chart.locator(".legend").first).to_contain_text("Decided 2 [2, 3]")
    expect(chart.locator("figcaption")).to_contain_text("a gap of 2 layers [1, 3]")

    def sides(part):
        box = part.bounding_box()
        return box["x"], box["x"] + box["width"]

    ticks = [np.mean(sides(chart.locator(".xtick").nth(layer))) for layer in (1, 3)]
    assert sides(chart.locator(".layer-below .shapelayer path")) == pytest.approx(ticks, abs=2)
    left, right = sides(chart.get_by_text("gap 2 [1, 3]", exact=True))
    assert ticks[0] < left < right < ticks[1]


@pytest.mark.parametrize("name", ["direction_response", "over_reply", "patching_map", "comparison"])
def test_the_other_pages_draw_and_fit_a_phone(show, name):
    stored = Path(__file__).parent / "artifacts" / "v2"
    if name == "comparison":
        result = el.compare(dict.fromkeys("ab", el.load_result(stored / "decision.json")))
    else:
        result = el.load_result(stored / f"{name}.json")
    page = show(report.page(result), PHONE)
    assert page.locator(".plot.drawn").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_an_evaluation_keeps_prompts_and_set_names_as_text(show):
    page = show(report.page(missing(HOSTILE, "<img")), PHONE)
    expect(page.locator(".cases .sample").first).to_have_text(HOSTILE)
    expect(page.locator("#scores .plot")).to_contain_text(HOSTILE[:43])
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_a_heat_map_keeps_every_token_as_text(show):
    result = deepcopy(inspection())
    tokens = ["<b>x</b>", "&lt;", "%{z}", "$x$", "a", "a"]
    result.tokens[-6:] = tokens
    result.lenses["logit"].grid[-1][-6:] = [Guess(token, 0.5) for token in tokens]
    page = show(report.page(result), PHONE)
    assert page.locator("#logit_lens .xtick").all_text_contents()[-6:] == tokens
    assert page.locator("#logit_lens .heatmap-label").all_text_contents()[-6:] == tokens
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_a_notebook_output_draws_offline(show):
    page = show(f"<meta charset='utf-8'>{study().chords._repr_html_()}")
    expect(page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(3)
