"""The pages in headless Chromium. Each test also fails on a request or a console error."""

import shutil
from copy import deepcopy
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright
from test_report_samples import HOSTILE, inspection, missing, study

from endlens import figures, report
from endlens.results.readings import Guess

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
    return replace(study(), trajectories=replace(paths, pca=xyz, umap=xyz))


def opaque_paths(page):
    script = "plots => plots.map(p => p.data.filter(t => t.z).map(t => (t.opacity ?? 1) == 1))"
    panels = page.locator(".flights .plot").evaluate_all(script)
    assert panels[0] == panels[1]
    return [index for index, opaque in enumerate(panels[0]) if opaque]


def middle_of_scene(page):
    page.locator(PCA).scroll_into_view_if_needed()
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
    assert opaque_paths(page) == [2]

    # On a slow machine, a drag straight after the click's redraw can be lost.
    assert any(drag_rotates(page, x, y) for _ in range(5))
    assert opaque_paths(page) == [2]

    page.locator(".prompts button").first.click()
    assert opaque_paths(page) == [0]
    page.locator(".prompts button").first.click()
    assert opaque_paths(page) == list(range(8))


def test_tabs_legends_and_downloads(show):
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


def test_a_phone_scrolls_past_a_3d_plot_until_it_is_unlocked(show):
    page = show(report.page(study()), PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    page.mouse.move(*middle_of_scene(page))
    before, top = camera(page), page.evaluate("scrollY")
    page.mouse.wheel(0, 100)
    page.wait_for_function("top => scrollY > top", arg=top)
    assert camera(page) == before

    page.get_by_role("button", name="Rotate").tap()
    page.mouse.move(*middle_of_scene(page))
    page.mouse.wheel(0, 100)
    zoomed = "([css, x]) => document.querySelector(css)._fullLayout.scene._scene.getCamera().eye.x"
    page.wait_for_function(f"{zoomed} > x + 0.01", arg=[PCA, before["x"]])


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
