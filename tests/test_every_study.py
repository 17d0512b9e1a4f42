"""Every registered study resumes and grows, with the records of one uninterrupted run."""

import functools
import json
import math
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from toys import (
    Wrapped,
    labelled,
    rowwise,
    run_unanalysed,
    run_unreported,
    seeded,
    shortest,
    slow_but,
)

from brittle.attacks import ATTACKS
from brittle.runner.memory import probe_pixels
from brittle.runner.preflight.recheck import recheck
from brittle.studies import STUDIES as ALL_STUDIES

# No proof can follow the curved model here, so test_certify.py stops and extends that study.
STUDIES = {name: study for name, study in ALL_STUDIES.items() if name != "certify"}
DATA = labelled(rowwise(), 7)
PROBE = probe_pixels((3, 8, 8), "cpu")

OTHER_RADII = {
    "sigma_zero": ([2, 4], [1, 3, 5]),
    "patch": ([0.03, 0.1], [0.02, 0.07, 0.2]),
    "spatial": ([4, 20], [2, 10, 40]),
}

WITH_RADII = [name for name, study in STUDIES.items() if "eps" in {s.key for s in study.settings()}]

# One attack of each kind, and the studies that are no plain attack.
KINDS = {"fgsm", "pgd", "fmn", "strong", "spatial", *(STUDIES.keys() - ATTACKS.keys())}


def each_kind_of(studies):
    return pytest.mark.parametrize("study", slow_but(studies, *KINDS.intersection(studies)))


@pytest.fixture(autouse=True)
def _a_short_trial(monkeypatch, short_probe):
    monkeypatch.setattr("brittle.runner.preflight.models.TRIAL_IMAGES", 2)
    monkeypatch.setattr("brittle.runner.preflight.misreading.TRIAL_IMAGES", 2)
    monkeypatch.setattr("brittle.runner.preflight.models.IMAGES_A_CLASS", 0)
    monkeypatch.setattr(  # a folder's first command alone makes these passes
        "brittle.runner.preflight.models._time_inference",
        lambda _loaded, _context, entry, _image: entry.latencies.append(0.001),
    )


def counted(study, models="ab", stop_after=None, settings=(), run=run_unanalysed, **arguments):
    """The records of one command, and how many images it passed through its models."""
    passes = []

    def forward(net, images):
        if not torch.equal(images, PROBE):  # which a model meets each time that it loads
            passes.append(len(images))
        if stop_after and sum(passes) > stop_after:
            raise KeyboardInterrupt
        return net(images)

    def recheck_apart(*given):
        """Judging stored results again is no work: a pass for each image and shown example."""
        before = len(passes)
        recheck(*given)
        assert sum(passes[before:]) <= len(DATA[0]) + len(list(Path("run/examples").glob("*"))) * 3
        del passes[before:]

    named = {name: Wrapped(rowwise(ord(name) - ord("a")), forward) for name in models}
    with patch("brittle.runner.preflight.prepare.recheck", recheck_apart):
        results = run(
            named, DATA, study, settings=shortest() | dict(settings), batch_size=2, **arguments
        )
    return results.records, sum(passes)


@functools.cache
def uninterrupted(study):
    return counted(study)


@functools.cache
def checking(images=7):
    """The passes with which a command on so many images checks one model, besides its work."""
    return counted("clean", "a", limit=images)[1] - images


@each_kind_of(STUDIES)
def test_a_stopped_run_resumes_and_then_has_nothing_left_to_do(study):
    expected, passes = uninterrupted(study)
    with pytest.raises(KeyboardInterrupt):
        counted(study, stop_after=passes - (passes - 2 * checking()) // 3, out="run")
    resumed, rest = counted(study, out="run")
    pd.testing.assert_frame_equal(resumed, expected, check_exact=True)
    assert 2 * checking() < rest < passes

    again, passes = counted(study, out="run", run=run_unreported)
    pd.testing.assert_frame_equal(again, expected, check_exact=True)
    assert passes == 2 * checking()


@each_kind_of(STUDIES)
def test_a_run_grows_by_a_model_and_by_images_with_only_the_new_work(study):
    expected, passes = uninterrupted(study)
    first = counted(study, "a", limit=4, out="run")[1]
    second = counted(study, "ab", limit=4, out="run")[1]
    grown, third = counted(study, "ab", out="run", run=run_unreported)
    pd.testing.assert_frame_equal(grown, expected, check_exact=True)
    assert first + second + third == passes + 3 * checking(4)


@each_kind_of(STUDIES)
def test_it_runs_on_images_that_are_not_square(study):
    shape = (1, 8, 20) if len(study) % 2 else (3, 20, 8)

    def build(seed):
        layer = seeded(lambda: torch.nn.Linear(math.prod(shape), 4), seed)
        return Wrapped(layer, lambda net, x: net(x.flatten(1) - 0.5))

    images = torch.rand(5, shape[0], 16, 40, generator=torch.Generator().manual_seed(0))
    models, size = {"a": build(0), "b": build(1)}, f"{shape[1]}x{shape[2]}"
    results = run_unreported(
        models,
        (images, torch.arange(5) % 4),
        study,
        size=size,
        allow_chance=True,
        settings=shortest(),
        out="run",
    )
    assert json.loads(Path("run/run.json").read_text())["data"]["shape"] == list(shape)
    rows = results.records.query("study == @study")
    assert set(rows.model) == {"a", "b"} and set(rows.status) <= {"ok", "not_found"}


@each_kind_of(WITH_RADII)
def test_added_radii_cost_only_their_own_work(study):
    key = f"{study}.eps"
    scale = 1 if "linf" in STUDIES[study].radii else 12
    first, added = [0.004 * scale, 0.02 * scale], [0.002 * scale, 0.01 * scale, 0.04 * scale]
    first, added = OTHER_RADII.get(study, (first, added))
    expected, _ = counted(study, settings={key: sorted(first + added)})
    alone = counted(study, settings={key: added})[1]
    counted(study, settings={key: first}, out="run")
    grown, passes = counted(study, settings={key: added}, out="run", run=run_unreported)
    if study == "fgsm":  # one gradient serves a command's radii, so two commands take two
        assert grown.pop("queries").sum() == 2 * expected.pop("queries").sum()
    if (
        study == "strong"
    ):  # it goes down the radii, so a fresh run has an example of its own at each
        grown, expected = (
            table[["model", "eps", "image", "correct"]] for table in (grown, expected)
        )
    pd.testing.assert_frame_equal(grown, expected, check_exact=True)
    assert passes <= alone - 2 * len(DATA[0])
    assert counted(study, settings={key: first}, out="run")[1] == 2 * checking()
