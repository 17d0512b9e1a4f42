"""`brittle compare --dry-run`. `benchmarks/dry_run.py` sets its estimate beside a real clock."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import COLOUR_MODEL, Wrapped, labelled, linear, run_unanalysed, shortest

from brittle.config.settings import gather_settings
from brittle.runner.estimate import estimate
from brittle.studies import STUDIES

pytestmark = pytest.mark.usefixtures("no_report")


def snapshot():
    paths = Path().rglob("*")
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in paths}


@pytest.fixture(autouse=True)
def _no_bytecode(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only with its model, by `each` seconds for each image's pass."""
    clock = SimpleNamespace(now=0.0, each=0.01, alone=0)

    def counted(net, images):
        clock.now += clock.each * len(images) + clock.alone * (len(images) == 1)
        return net(images)

    clock.model = Wrapped(linear(), lambda net, images: counted(net, images))
    monkeypatch.setattr("brittle.runner.estimate.perf_counter", lambda: clock.now)
    monkeypatch.setattr(
        "brittle.runner.preflight.models.time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    return clock


def estimated(model, data, studies, overrides=None, **others):
    given = {"data": data, "studies": studies, "device": "cpu", "precision": "fp32", **others}
    return estimate(gather_settings({"m": model}, None, overrides, **given), Path("run"), False)


@pytest.mark.slow
@pytest.mark.usefixtures("few_rounds")
def test_every_study_is_listed_and_nothing_is_written(colours, command):
    settings = [word for key, its in shortest().items() for word in ("--set", f"{key}={its}")]
    flags = ["twin=colour.py:build", *colours[:-1], "runs/a/b", "--study", ",".join(STUDIES)]
    before = snapshot()
    code, out, err = command("compare", *flags, *settings, "--limit", 6, "--dry-run")
    assert (code, snapshot()) == (0, before), err
    for title in ("Strong", "Generated corruptions", "Fitting a universal perturbation"):
        assert out.count(f"{title} on ") == 2
    assert out.count(" on twin ") >= len(STUDIES) - 1  # the clean images were done in the checks


def test_finished_work_is_left_out_and_the_folder_is_untouched(colours, command):
    flags = ["compare", *colours[:-2], "--study", "fgsm,universal", "--set", "universal.batches=2"]
    command(*flags, "--limit", 12)
    before = snapshot()
    assert "No work is left" in command(*flags, "--limit", 12, "--dry-run")[1]
    out = command(*flags, "--dry-run")[1]
    assert "6 images" in next(line for line in out.splitlines() if line.startswith("FGSM"))
    assert "Fitting a universal" in out  # a real run would delete the smaller fit
    assert snapshot() == before


@pytest.mark.parametrize(
    "flags",
    [
        ["--study", "pgdd"],
        ["--eps", "8"],
        ["--data", "absent"],
        ["--data", "damaged"],
        ["--seed", 1],
        ["--size", 9],
        ["--study", "fgsm", "--export", "png"],
        ["--out", "littered"],
        ["--device", "abacus"],
        ["absent.py:build"],
    ],
    ids=str,
)
def test_bad_input_gets_a_real_runs_error(flags, colours, command):
    Path("damaged/0").mkdir(parents=True)
    Path("damaged/0/a.png").write_text("not an image")
    Path("littered").mkdir()
    Path("littered/report.html").touch()
    command("compare", *colours, "--study", "fgsm")
    before = snapshot()
    dry = command("compare", *colours, *flags, "--dry-run")
    assert (dry[0], snapshot()) == (1, before)
    assert dry == command("compare", *colours, *flags)


def test_what_the_checks_found_is_said(colours, command):
    Path("cut.py").write_text(COLOUR_MODEL.replace("pixels.mean", "pixels.detach().mean"))
    flags = ["--data", "images", "--size", 9, "--study", "fgsm", "--dry-run"]
    code, out, _ = command("compare", "cut=cut.py:build", *flags)
    notes = [line for line in out.splitlines() if line.startswith("Note: ")]
    assert code == 0
    assert any("enlarged to 9 × 9" in note for note in notes)
    assert any(note.startswith("Note: For cut, the search keeps the gradient") for note in notes)


def test_a_file_cannot_be_the_folder(colours, command):
    for dry in ([], ["--dry-run"]):
        code, _, err = command("compare", *colours[:-1], "colour.py/run", *dry)
        assert (code, "Can't use colour.py/run as the run folder" in err) == (1, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("eps", [0.0005, 0.1], ids=["most images hold", "all fall at once"])
def test_a_sample_predicts_the_passes_of_searches_that_stop_early(eps, clock):
    data = labelled(linear(), 600)
    clock.each = 0.05
    found = estimated(clock.model, data, "pgd,strong", eps=eps)
    dry, clock.now = clock.now, 0
    run_unanalysed({"m": clock.model}, data, "pgd,strong", eps=eps, precision="fp32")
    assert found.seconds == pytest.approx(clock.now, rel=0.25)
    assert dry < clock.now / 3
    assert not any(work.rough for work in found.work)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("few_rounds")
def test_one_slow_image_in_the_sample_is_not_multiplied(clock):
    data = labelled(linear(), 1000)
    in_order = run_unanalysed(linear(), data, "clean").records.image
    slow = data[0][int(in_order[110])]

    def hiding_its_gradient(net, images):
        near = (images - slow).abs().amax((1, 2, 3), keepdim=True) < 0.01
        return net(torch.where(near, images.detach(), images))

    model, clock.each, clock.alone = Wrapped(clock.model, hiding_its_gradient), 0.002, 0.2
    found = estimated(model, data, "strong", eps=1e-6)
    assert 110 < found.work[-1].timed < 500
    clock.now = 0
    run_unanalysed({"m": model}, data, "strong", eps=1e-6, precision="fp32")
    assert found.seconds == pytest.approx(clock.now, rel=0.25)


@pytest.mark.usefixtures("short_probe")
def test_a_long_search_is_cut_off_and_called_rough(clock):
    clock.each = 1
    found = estimated(clock.model, labelled(linear(), 20), "pgd", {"pgd.steps": 5000}, eps=1e-5)
    (work,) = found.work
    assert work.rough
    assert clock.now < 200
    assert work.seconds > 20 * 5000
