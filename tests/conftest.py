import gc
import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from toys import COLOUR_MODEL, colour_folders

from brittle import cli
from brittle.attacks.strong import LATER


def _fail_if_unexpected(report):
    """With BRITTLE_TEST_SKIPS set, as in CI, a skip must give one of the reasons that it lists."""
    expected = os.environ.get("BRITTLE_TEST_SKIPS")
    if expected is not None and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in expected.split(";"):
            report.outcome, report.longrepr = "failed", f"An unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the imported libraries' objects out of every garbage collection, or each takes 0.5 s."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _late_imports_frozen():
    """Likewise for a large library that a test was the first to import."""
    before = len(sys.modules)
    yield
    if len(sys.modules) > before + 50:
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def neurips():
    folder = os.environ.get("BRITTLE_TEST_NEURIPS")
    if not folder:
        pytest.skip("set BRITTLE_TEST_NEURIPS to the NeurIPS-2017 folder")
    return Path(folder)


@pytest.fixture
def colours(tmp_path):
    """Class folders and a model for them, as arguments of `brittle compare`."""
    colour_folders(tmp_path / "images", names=("0", "1", "2"))
    (tmp_path / "colour.py").write_text(COLOUR_MODEL)
    return ["colour.py:build", "--data", "images", "--size", "8", "--out", "run"]


@pytest.fixture
def few_rounds(monkeypatch):
    """Cuts strong's late rounds, where its strength is not what is tested."""
    monkeypatch.setattr("brittle.attacks.strong.LATER", LATER[:2])
    monkeypatch.setattr("brittle.attacks.strong.LAST_QUERIES", 20)


@pytest.fixture
def no_report(monkeypatch):
    """Writing the report is most of a small run's time, even without its figures."""
    monkeypatch.setattr("brittle.runner.comparison.write_report", lambda *_: None)


@pytest.fixture
def no_remedies(monkeypatch):
    """Leaves a model's gradient and scores as they are, with no passes to probe them."""
    monkeypatch.setattr("brittle.diagnosis.Diagnosis.check_scores_and_gradient", lambda _: None)


@pytest.fixture
def short_probe(monkeypatch):
    """Spares a model the hundred passes that look for randomness."""
    monkeypatch.setattr("brittle.runner.preflight.remedies.repeats_to_probe", lambda _: 2)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process; a traceback would fail the test."""

    def call(*arguments):
        monkeypatch.setattr("sys.argv", ["brittle", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def loopback(tmp_path, monkeypatch):
    """A web server for its `folder`, and an empty download cache."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            self.server.asked.append(self.path)

    (served := tmp_path / "served").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as httpd:
        httpd.asked, httpd.folder = [], served
        httpd.address = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("BRITTLE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture(autouse=True)
def _unrendered_figures(request, monkeypatch):
    """Rendering is most of a small run's time, so only a test marked `figures` goes that far."""

    def only_draw(draw, _warning):
        draw(Figure().subplots())
        return dict.fromkeys(("png", "pdf", "svg"), b"")

    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("brittle.report.page.render", only_draw)
