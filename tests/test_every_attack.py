"""What must hold for every registered attack, in each norm that it works in."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage
from toys import (
    Wrapped,
    brief,
    convnet,
    labelled,
    linear,
    run,
    run_unanalysed,
    run_unreported,
    slow_but,
    value,
)

import brittle
from brittle.attacks import ATTACKS
from brittle.data.source import Source

RADII = {"linf": [0.003, 0.02], "l2": [0.03, 0.2], "l1": [0.1, 1], "l0": [1, 2]}
RADII |= {"patch": [0.02, 0.1], "spatial": [5, 20]}
BREAKING = {"linf": 0.1, "l2": 2, "l1": 20, "l0": 30, "patch": 0.6, "spatial": 180}

EVERY = [(name, norm) for name, attack in ATTACKS.items() for norm in attack.radii]
IN_THEIR_FIRST_NORM = [(name, next(iter(attack.radii))) for name, attack in ATTACKS.items()]

each_attack_once = pytest.mark.parametrize(("study", "norm"), slow_but(EVERY, *IN_THEIR_FIRST_NORM))


def attack(model, data, study, norm, run=run_unreported, **arguments):
    settings = brief(study) | {f"{study}.eps": arguments.pop("eps", RADII[norm])}
    return run(model, data, study, norm=norm, settings=settings, **arguments)


def size_of(example, clean, norm, parameters):
    """The least radius that allows the example, found without Brittle's threats."""
    change = (example - clean).double()
    changed = change.abs().amax(0) > 0
    if norm == "spatial":
        degrees, right, down = parameters
        moved = np.stack([turned(channel, degrees, right, down) for channel in clean.numpy()])
        assert np.allclose(moved, example, atol=1e-5) and max(abs(right), abs(down)) <= 1
        return max(abs(degrees), 1e-4)
    if norm == "patch":
        top, left, side = map(int, parameters)
        assert changed[top : top + side, left : left + side].sum() == changed.sum()
        return side**2 / changed.numel()
    return (
        changed.sum() if norm == "l0" else change.norm(p={"linf": np.inf, "l2": 2, "l1": 1}[norm])
    )


def turned(channel, degrees, right, down):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    matrix, centre = np.array([[cos, sin], [-sin, cos]]), (np.array(channel.shape) - 1) / 2
    offset = centre - matrix @ centre - [down, right]
    return ndimage.affine_transform(channel, matrix, offset, order=1, mode="grid-constant")


@each_attack_once
def test_radius_zero_gives_the_clean_accuracy(study, norm):
    model = convnet()
    images, labels = labelled(model)
    labels[:5] = (labels[:5] + 1) % 4
    results = attack(model, (images, labels), study, norm, eps=0)
    assert value(results, study, "accuracy") == value(results, "clean", "accuracy") == [0.875]


@pytest.mark.parametrize(
    ("study", "norm"), slow_but(EVERY, *IN_THEIR_FIRST_NORM, *(("strong", n) for n in ("l1", "l0")))
)
def test_examples_are_real_and_keep_to_the_radius_and_the_pixel_range(study, norm):
    model = convnet()
    images = (3 * labelled(model, 16)[0] - 1).clamp(0, 1)  # many pixels on the edge of the range
    labels = model(images).argmax(1)
    eps = [0.05, 0.4] if norm in ("linf", "l2") else RADII[norm]
    # The report is written for each attack, and for each norm.
    how = run if (study, norm) in IN_THEIR_FIRST_NORM or study == "strong" else run_unreported
    results = attack(model, (images, labels), study, norm, how, eps=eps, out="run", export="exact")
    assert set(results.records.status) <= {"ok", "not_found"}
    broken = results.records.query("study == @study and not correct")
    assert len(broken)
    for row in broken.itertuples():
        example, index = torch.from_numpy(np.load(f"run/{row.file}")), int(row.image)
        size = size_of(example, images[index], norm, row.parameters)
        assert 0 <= example.min() <= example.max() <= 1
        assert size == pytest.approx(row.distance, rel=1e-5)
        assert not size > row.eps * 1.00002
        assert model(example[None]).argmax() == row.prediction != labels[index]


def test_batch_size_changes_no_verdict_of_a_model_in_training_mode():
    model, data = convnet().train(), labelled(convnet(), 10)  # with BatchNorm and dropout
    first, *others = (attack(model, data, "pgd", "linf", batch_size=n).records for n in (1, 7, 32))
    assert first.query("study == 'clean'").correct.all()
    for other in others:
        pd.testing.assert_frame_equal(first, other, rtol=0.01, atol=1e-4)


@pytest.mark.filterwarnings("error:.*NaN")
@pytest.mark.parametrize("classes", slow_but([2, 3], 2))
@each_attack_once
def test_few_classes_are_enough(study, norm, classes):
    model = linear(classes)
    images, labels = labelled(model, 12)
    budgets = {key.partition(".")[2]: budget for key, budget in brief(study).items()}
    if study == "boundary":  # it walks slowly
        budgets["queries"] = 2500
    for eps in RADII[norm][0], BREAKING[norm]:  # at the first, a cascade reaches its later stages
        found, success = brittle.attack(
            model, images, labels, eps, method=study, norm=norm, **budgets
        )
        assert success.equal(model(found).argmax(1) != labels)
    assert success.all()


def test_a_single_logit_is_enough():
    model = Wrapped(linear(), lambda inner, images: inner(images).diff(dim=1))
    radii = [RADII["linf"][0], BREAKING["linf"]]
    results = attack(model, labelled(linear(), 12), "autoattack", "linf", eps=radii)
    assert value(results, "autoattack", "accuracy")[-1] == 0
    assert (results.records.status == "ok").all()


@pytest.mark.parametrize("seed", slow_but([0, 1], 0))
@each_attack_once
def test_an_images_result_is_its_own_on_random_problems(study, norm, seed):
    """Sizes, classes, radii, batches and the other images are all drawn from the seed."""
    rng = np.random.default_rng([seed, *study.encode()])
    shape = (rng.choice([1, 3]), *rng.integers(5, 10, 2))
    images = torch.tensor(rng.uniform(-0.2, 1.2, (6, *shape)).clip(0, 1), dtype=torch.float32)
    weight = torch.tensor(rng.normal(size=(rng.integers(2, 12), *shape)), dtype=torch.float32)
    # No matrix product, whose rounding changes with the batch.
    model = Wrapped(
        torch.nn.Identity(),
        lambda _, x: (torch.sin(2 * x[:, None] - 1) * weight).sum((2, 3, 4)) / 5,
    )
    radius = 10 ** rng.uniform(-2, -0.5) * (1 if norm == "linf" else 10)
    radius = {"l0": np.ceil(radius), "patch": 0.05 + radius / 10}.get(norm, radius)
    data, given = (images, model(images).argmax(1)), {"eps": radius, "seed": seed}
    whole = attack(model, data, study, norm, batch_size=6, **given).records
    given["run"] = run_unanalysed
    assert set(whole.status) <= {"ok", "not_found"}  # the judge found no pixel or radius astray
    assert not (whole.distance > whole.eps * 1.00002).any()
    with mock.patch.object(Source, "shuffled", lambda source, _: source.items[::-1]):
        part = attack(
            model, data, study, norm, batch_size=int(rng.integers(1, 4)), limit=4, **given
        )
    rows = [r.set_index(["study", "image"]).sort_index() for r in (part.records, whole)]
    pd.testing.assert_frame_equal(rows[0], rows[1].loc[rows[0].index], rtol=1e-3)
