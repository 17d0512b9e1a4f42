"""--time, on a clock that moves only with the models. `benchmarks/timed.py` uses a real one."""

from itertools import count
from types import SimpleNamespace

import pytest
import torch
from toys import Wrapped, labelled, linear, run_unanalysed, run_unreported

import brittle
from brittle.core.errors import BrittleError
from brittle.paper.sharing import Job, share_time

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("no_remedies", "short_probe"),
]
DATA = labelled(linear(), 600)
GIVEN = {"studies": "fgsm,pgd", "eps": 0.002, "precision": "fp32", "out": "run"}


@pytest.fixture
def clock(monkeypatch):
    """Each pass of an image takes `each` seconds, and one near `slow` takes a hundred."""
    clock = SimpleNamespace(now=0.0, each=0.1, slow=None, stop=torch.inf)

    def counted(net, images):
        clock.now += clock.each * len(images)
        if clock.slow is not None and images.requires_grad:
            clock.now += 100 * int(((images - clock.slow).abs().amax((1, 2, 3)) < 0.01).any())
        if clock.now > clock.stop:
            raise KeyboardInterrupt
        return net(images)

    clock.models = {n: Wrapped(linear(), lambda net, x: counted(net, x)) for n in "ab"}
    for module in ("runner.comparison", "runner.budget", "runner.schedule", "paper.sharing"):
        monkeypatch.setattr(f"brittle.{module}.monotonic", lambda: clock.now)
    monkeypatch.setattr(
        "brittle.runner.preflight.models.time", SimpleNamespace(perf_counter=lambda: clock.now)
    )
    return clock


def images_in(folder="run"):
    """The one number of images that every model has in every study of a finished run."""
    results = brittle.load(folder)
    (images,) = set(results.summary.query("metric == 'accuracy'").n)
    assert set(results.records.groupby(["study", "model"]).image.nunique()) == {images}
    return images


def test_it_keeps_its_time_and_goes_on_for_as_long_again(clock):
    run_unreported(clock.models, DATA, time="5min", **GIVEN)
    first = images_in()
    assert clock.now == pytest.approx(300, rel=0.05)
    timed = run_unreported(clock.models, DATA, time="5min", **GIVEN).records
    assert clock.now == pytest.approx(600, rel=0.05)
    assert 1.5 * first < images_in() < 600
    whole = run_unanalysed(clock.models, DATA, **GIVEN | {"out": None, "limit": images_in()})
    columns = ["study", "model", "image", "correct"]
    assert timed[columns].equals(whole.records[columns])


def test_an_image_that_takes_too_long_is_cut_off_and_a_later_command_finishes_it(clock):
    in_order = run_unanalysed(linear(), DATA, "pgd", eps=0.002).records.query("study == 'pgd'")
    place = next(i for i in count(25) if in_order.correct.iloc[i])
    clock.slow = DATA[0][int(in_order.image.iloc[place])]
    run_unreported(clock.models, DATA, time=400, **GIVEN)
    assert clock.now < 400 * 1.02 + 100 + 10  # a pass can't be stopped
    assert 0 < images_in() <= place
    for _ in range(place):
        run_unreported(clock.models, DATA, time=400, **GIVEN)
        if images_in() > place:
            break
    assert images_in() > place


def test_an_interrupted_run_gets_a_whole_report_in_time(clock):
    clock.stop = 500
    with pytest.raises(KeyboardInterrupt):
        run_unreported(clock.models, DATA, **GIVEN)
    clock.now, clock.stop = 0, torch.inf
    run_unreported(clock.models, DATA, time=200, **GIVEN)
    assert clock.now == pytest.approx(200, rel=0.1)
    assert "This verdict rests on only" in brittle.load("run").verdict


def test_too_little_time_still_gives_a_report_and_enough_time_ends_early(clock):
    run_unreported(clock.models, DATA, time=1, **GIVEN)
    assert images_in() == 1
    run_unreported(clock.models, DATA, time="10h", limit=30, **GIVEN)
    assert images_in() == 30 and clock.now < 600


def test_the_end_of_the_time_is_a_look(clock):
    results = run_unreported(clock.models, DATA, time=500, until_decided=True, **GIVEN)
    assert 40 < images_in() < 387  # from which two copies of a model are alike
    assert f"and {images_in()} images" in results.methods and "examined at 40" in results.methods


def test_a_universal_perturbation_is_fitted_once_at_the_end(clock):
    settings = {"universal.batches": 20, "universal.batch": 2}
    given = GIVEN | {"studies": "fgsm,universal", "settings": settings}
    results = run_unreported(clock.models, DATA, time=300, **given)
    assert clock.now == pytest.approx(300, rel=0.15)
    counts = results.records.groupby("study").image.nunique()
    assert counts["universal"] == counts["fgsm"] - counts["fgsm"] // 2
    assert not any("fitted again" in note for note in results.notes)
    with pytest.raises(BrittleError, match="Give a longer --time"):
        run_unreported(clock.models, DATA, time=10, **given)


def test_more_images_are_checked_for_a_wrong_reading(clock, monkeypatch):
    tried = []
    monkeypatch.setattr(
        "brittle.runner.preflight.models.misreading",
        lambda _, run, *__: tried.append(len(run.items)),
    )
    clock.each = 0.001
    run_unreported({"a": clock.models["a"]}, DATA, time=30, **GIVEN | {"studies": "fgsm"})
    assert tried[0] == 16 and tried[-1] >= 100 and images_in() == 600


@pytest.mark.slow
def test_a_worker_that_is_late_is_not_waited_for():
    import time

    late = DATA[0][int(run_unanalysed(linear(), DATA, "clean").records.image[30])]

    def stalls(net, images):
        if images.requires_grad and ((images - late).abs().amax((1, 2, 3)) < 0.01).any():
            time.sleep(3600)
        return net(images)

    run_unreported(Wrapped(linear(), stalls), DATA, time=60, workers=1, **GIVEN)
    assert 0 < images_in() <= 30


def test_the_papers_tables_share_the_time_cheapest_first(clock):
    ran = []

    def job(title, least, most):
        def run(seconds):
            ran.append((title, min(seconds, most)))
            clock.now += ran[-1][1]

        return Job(title, least, most, run)

    jobs = [job("dear", 90, 900), job("long", 20, 500), job("short", 15, 20), job("first", 5, 400)]
    assert share_time(jobs, 100) == ["dear"]
    assert ran == [("first", 32.5), ("short", 20), ("long", 47.5)]
    assert share_time(jobs[:2], clock.now + 10) == ["dear"] and ran[-1] == ("long", 10)


def test_the_paper_names_what_did_not_fit_and_a_long_dry_run_offers_a_time(colours, command):
    flags = ["paper", *colours, "--study", "fgsm,transfer,cw", "--set", "cw.steps=1000000"]
    flags += ["--set", "cw.rounds=1000"]
    out = command(*flags, "--dry-run")[1]
    assert out.splitlines()[-1] == f"  brittle {' '.join(flags)} --time 30min"
    code, out, err = command(*flags, "--time", "10min")
    assert code == 0, err
    assert out.splitlines()[-1].endswith("need a longer --time: Table 1's C&W.")
    assert set(brittle.load("run").records.study) == {"clean", "fgsm", "transfer"}
