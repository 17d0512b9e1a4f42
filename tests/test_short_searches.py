"""The passes that DDN, DeepFool and Boundary save cost no strength."""

import foolbox
import numpy as np
import pandas as pd
import pytest
import torch
from toys import (
    Wrapped,
    by_image,
    convnet,
    distances,
    exact_distances,
    labelled,
    linear,
    rowwise,
)
from toys import run as analysed
from toys import run_unanalysed as run

from brittle import BrittleError
from brittle.attacks import ATTACKS
from brittle.engine.model import Model
from brittle.runner.memory import probe_pixels


def queries(results, study):
    return by_image(results, study, "queries").iloc[:, 0].to_numpy()


def at_distances(model, wanted):
    """Images that lie this far from the boundary of a linear model of two classes."""
    images, _ = labelled(model, len(wanted))
    normal = model[1].weight.detach().diff(dim=0).view(1, 3, 8, 8)
    beyond = model(images).detach().diff(dim=1)[:, 0] / normal.norm() + wanted
    return images - beyond.view(-1, 1, 1, 1) * normal / normal.norm(), torch.zeros(len(wanted))


@pytest.mark.parametrize("target", [None, "random"])
def test_ddn_finds_every_near_boundary_in_under_half_of_its_steps(target):
    wanted = torch.logspace(-3, -0.7, 20)
    results = run(linear(), at_distances(linear(), wanted), "ddn", target=target)
    ratio = distances(results, "ddn") / wanted.numpy()
    assert 0.999 < ratio.min() <= ratio.max() < 1.01
    assert queries(results, "ddn").max() < 50


@pytest.mark.parametrize(("distance", "margin"), [(0.3, True), (0.05, False)])
def test_ddn_keeps_the_whole_schedule_for_a_far_boundary_and_for_cross_entropy(
    distance, margin, monkeypatch
):
    given = linear(), at_distances(linear(), distance * torch.linspace(1, 3, 6))
    settings = {"ddn.margin": margin}
    results = run(*given, "ddn", settings=settings)
    monkeypatch.setattr("brittle.attacks.ddn.NEAR", 0)
    assert results.records.equals(run(*given, "ddn", settings=settings).records)
    assert set(queries(results, "ddn")) == {100}


@pytest.mark.parametrize("steps", [3, 12, 24])
def test_ddn_takes_no_more_than_its_steps(steps):
    results = run(convnet(), labelled(convnet(), 12), "ddn", settings={"ddn.steps": steps})
    assert queries(results, "ddn").max() == steps


@pytest.mark.parametrize(
    "bend",
    [
        lambda gap: (3 * gap).tanh(),  # flat beyond the boundary, so secants creep
        lambda gap: (30 * gap).expm1(),  # steep beyond it, so they fall far short
        lambda gap: 100 * gap - 99 * gap.detach(),  # the boundary seems 100 times as near
    ],
)
def test_ddn_isnt_misled_by_its_estimates_of_the_boundary(bend):
    def forward(inner, images):
        gap = inner(images).diff(dim=1)
        return torch.cat([0 * gap, bend(gap)], 1)

    wanted = torch.linspace(0.02, 0.5, 13)
    results = run(Wrapped(linear(), forward), at_distances(linear(), wanted), "ddn")
    ratio = distances(results, "ddn") / wanted.numpy()
    assert 0.999 < ratio.min() <= ratio.max() < 1.03


def test_ddn_comes_as_near_as_foolboxs_100_steps_in_under_half_of_them():
    model = convnet(2)
    images, labels = labelled(model, 40)
    wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
    found = [foolbox.attacks.DDNAttack(steps=n).run(wrapped, images, labels) for n in (100, 120)]
    theirs = (torch.stack(found) - images).flatten(2).norm(dim=2).numpy()
    results = run(model, (images, labels), "ddn")
    ratio = distances(results, "ddn") / theirs
    assert np.median(ratio[0]) <= 1 and ratio[0].mean() <= 1
    # One image has two local minima 5% apart, and Foolbox's schedules end in either.
    assert ratio.min(0).max() < 1.05
    assert queries(results, "ddn").mean() < 50


@pytest.mark.parametrize("study", ["ddn", "boundary"])
def test_a_search_ends_at_the_same_step_in_any_batch_and_on_a_gpus_path(study, monkeypatch):
    given = rowwise(), labelled(rowwise(), 5), study
    settings = {"boundary.steps": 300}
    whole = run(*given, settings=settings).records
    monkeypatch.setattr(Model, "sync_every", 3)
    monkeypatch.setattr("brittle.core.tensors.Tensor.is_cpu", False)
    pd.testing.assert_frame_equal(run(*given, settings=settings, batch_size=2).records, whole)


def test_deepfool_makes_no_forward_pass_just_to_choose_its_classes():
    results = run(linear(), labelled(linear(), 12), "deepfool")
    assert set(queries(results, "deepfool")) == {2}  # one step, and a look at where it led


@pytest.mark.slow
def test_boundary_comes_near_every_images_closed_form_and_then_stops():
    data = labelled(linear(), 8)
    results = run(linear(), data, "boundary")
    ratio = distances(results, "boundary") / exact_distances(linear(), *data, "l2")
    assert 1 <= ratio.min() <= ratio.max() < 1.01
    assert queries(results, "boundary").max() < 12_500


@pytest.mark.slow
def test_boundary_needs_under_half_of_the_originals_steps():
    given = convnet(), labelled(convnet(), 16), "boundary"
    original = run(*given, settings={"boundary.steps": 1500, "boundary.original": True})
    results = run(*given, settings={"boundary.steps": 750})
    assert np.median(distances(results, "boundary") / distances(original, "boundary")) < 1


def test_boundary_answers_a_failure_with_the_mirrored_step():
    seen, (image, label) = [], labelled(linear(), 1)

    def model(images):
        if not torch.equal(images, probe_pixels((3, 8, 8), "cpu")):
            seen.append(images[0] - image[0])
        return linear()(images)

    run(model, (image, label), "boundary", settings={"boundary.steps": 300})
    asked = torch.stack(seen[-201:-1])
    fooled = linear()(image + asked).argmax(1) != label
    directions = torch.nn.functional.normalize(asked.flatten(1))
    successes = (fooled[:-2] & ~fooled[1:-1]).nonzero()[:, 0]  # each followed by a failure
    here, failed, mirrored = (directions[successes + later] for later in range(3))
    assert len(successes) > 20
    assert torch.cosine_similarity(failed - here, mirrored - here).max() < -0.8


@pytest.mark.parametrize("how", [{"protocol": "paper"}, {"settings": {"boundary.original": True}}])
def test_the_original_boundary_is_the_papers_and_its_folder_says_so(how):
    given, settings = (linear(), labelled(linear(), 3)), {"boundary.steps": 400}
    arguments = how | {"settings": settings | how.get("settings", {})}
    original = run(*given, "boundary", settings=settings | {"boundary.original": True})
    results = analysed(*given, "boundary", out="run", **arguments)
    assert results.records.equals(original.records)
    assert "its authors' own algorithm" in results.methods
    other = how | {"settings": settings | {"boundary.original": False}}
    with pytest.raises(BrittleError, match=r"--set boundary\.original=true"):
        run(*given, "boundary", out="run", **other)


def test_a_revision_is_no_setting():
    with pytest.raises(BrittleError, match=r"Unknown setting 'ddn\.revision'"):
        run(linear(), labelled(linear(), 3), "ddn", settings={"ddn.revision": 1})


def test_a_baseline_of_another_revision_is_refused_by_name(command):
    given = linear(), labelled(linear(), 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ATTACKS["ddn"], "revision", 1)
        run(*given, "ddn", out="old")
    assert "revision 2 of its code" in analysed(*given, "ddn", out="new").methods
    code, out, _ = command("check", "new", "--against", "old", "--max-drop", 0.5)
    assert code == 3 and "revision 1 of ddn" in out
