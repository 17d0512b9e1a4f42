"""The report in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from toys import Wrapped, labelled, linear, run, slow_but

CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def biased(index):
    """Right on fewer images, the higher its index."""
    return Wrapped(linear(), lambda net, x: net(x) + x.new_tensor([0.005 * index, 0]))


@pytest.mark.parametrize("count", slow_but([1, 2, 15], 2))
@pytest.mark.figures
def test_the_page_fits_sorts_and_asks_for_nothing(count):
    models = {f"organisation/a_rather_long_model_name.in1k_{i}": biased(i) for i in range(count)}
    results = run(models, labelled(linear(), 40), "fgsm,transfer", out="run")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address := Path("run/report.html").resolve().as_uri())
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("h2").first.bounding_box()["y"] < 200
        assert results.verdict.startswith(page.locator("h2").first.inner_text())
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        swatches = "[...document.querySelectorAll('.swatch')].map((s) => s.style.background)"
        assert len(set(page.evaluate(swatches))) == count

        def accuracies():
            page.locator("#clean th button").nth(1).click()
            cells = page.locator("#clean tbody td:nth-child(2)").all_inner_texts()
            return [float(cell.split()[0]) for cell in cells]

        expected = sorted(
            100 * results.summary.query("study == 'clean' and metric == 'accuracy'").value
        )
        assert accuracies() == pytest.approx(expected)
        assert accuracies() == pytest.approx(expected[::-1])
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert not errors
