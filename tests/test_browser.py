"""The report in a real browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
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


@contextmanager
def opened(file):
    """The page, which must fit a wide and a narrow window, and ask for nothing."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(address := Path(file).resolve().as_uri())
        for width in (375, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert not errors


@pytest.mark.parametrize("count", slow_but([1, 2, 15], 2))
@pytest.mark.figures
def test_the_report_leads_with_the_answer_and_sorts(count):
    models = {f"organisation/a_rather_long_model_name.in1k_{i}": biased(i) for i in range(count)}
    results = run(models, labelled(linear(), 40), "fgsm,transfer", out="run")
    with opened("run/report.html") as page:
        assert page.locator("h2").first.bounding_box()["y"] < 200
        assert page.locator("#scorecard").bounding_box()["y"] < 500
        assert page.locator(".answer").inner_text().lower().count("cannot tell") <= 1
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
        swatches = "[...document.querySelectorAll('.swatch')].map((s) => s.style.background)"
        assert len(set(page.evaluate(swatches))) == count

        def images_in_each_class():
            page.locator("#classes table").first.locator("th button").last.click()
            cells = page.locator("#classes table").first.locator("tbody td:last-child")
            return list(map(int, cells.all_inner_texts()))

        expected = sorted(set(results.slices.query("metric == 'accuracy'").n))
        assert len(expected) == 2
        assert images_in_each_class() == expected
        assert images_in_each_class() == expected[::-1]


def test_the_filters_show_the_failures_that_they_name():
    images, labels = labelled(linear(), 40)
    cameras = ["<old> 'one'", "All"] * 20
    data = pd.DataFrame({"image": list(images.numpy()), "label": labels, "camera": cameras})
    given = {"eps": 0.005, "transforms": {"flip": lambda x: x.flip(2)}, "out": "run"}
    failures = run({"a": biased(0), "b": biased(4)}, data, "fgsm", **given).failures
    with opened("run/images.html") as page:
        kept, cards = failures, page.locator(".cards > figure:visible")
        assert cards.count() == len(failures)
        for name, shown, column, value in (
            ("model", "b", "model", "b"),
            ("slice", f"camera = {cameras[0]}", "camera", cameras[0]),
            ("condition", "Transform flip", "condition", "flip"),
            ("class", "1", "label", "1"),
        ):
            page.select_option(f"select[name={name}]", value=shown)
            before, kept = len(kept), kept[kept[column] == value]
            assert before > cards.count() == len(kept) == int(page.inner_text("#count")) > 0
        for name in ("model", "slice", "condition", "class"):
            page.select_option(f"select[name={name}]", index=0)
        assert cards.count() == len(failures)
