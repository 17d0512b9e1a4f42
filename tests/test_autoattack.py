"""AutoAttack and its stages against pyautoattack, on a model trained to resist them."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from digits import RADII
from reference import STAGE_IMAGES, STAGES, digits, peer_accuracy
from toys import by_image, exact_distances, labelled, linear, run_unreported, slow_but, value

from brittle.attacks.apgd import checkpoint_gaps
from brittle.attacks.autoattack import AutoAttack
from brittle.attacks.square import Square
from brittle.core.randomness import uniforms


@pytest.mark.slow
@pytest.mark.parametrize("norm", RADII)
def test_no_weaker_than_pyautoattack_on_a_robust_model(norm, monkeypatch):
    model, *data = digits()
    proposals, step = defaultdict(set), Square.step

    def counted(attack, oracle, batch, state):
        if attack.queries == 5001:  # by number, since a dropped proposal is made again
            for seed, number in zip(batch.seed.tolist(), state.step.tolist(), strict=True):
                proposals[seed].add(number)
        return step(attack, oracle, batch, state)

    monkeypatch.setattr(Square, "step", counted)
    theirs = peer_accuracy(norm)
    assert 0.3 < theirs < 0.9  # an undefended model would prove nothing
    results = run_unreported(model, data, "autoattack", norm=norm, eps=RADII[norm])
    assert value(results, "autoattack", "accuracy")[0] <= theirs + 0.01
    default = run_unreported(model, data, None, norm=norm, eps=RADII[norm])
    assert value(default, "strong", "accuracy")[0] <= theirs + 1e-6
    assert 10 * default.records.queries.sum() < results.records.queries.sum()
    # A survivor met every stage in full, and every target cost one more look at the clean image.
    survivors = results.records.query("study == 'autoattack' and correct")
    assert list(proposals.values()).count(set(range(5000))) == len(survivors)
    # Square doesn't ask about a proposal that changes nothing.
    assert (survivors.queries - (100 + 9 * 101 + 9 * 201)).between(2000, 5001).all()


@pytest.mark.parametrize("norm", slow_but(RADII, "linf"))
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_alone_is_as_strong_as_pyautoattacks(stage, norm, monkeypatch):
    """The cascade would hide a weak stage behind the others."""
    every = AutoAttack.stages
    monkeypatch.setattr(AutoAttack, "stages", lambda self: {stage: every(self)[stage]})
    model, images, labels = digits()
    data = images[:STAGE_IMAGES], labels[:STAGE_IMAGES]
    results = run_unreported(model, data, "autoattack", norm=norm, eps=RADII[norm])
    assert value(results, "autoattack", "accuracy")[0] <= peer_accuracy(norm, stage) + 0.031


@pytest.mark.parametrize("classes", slow_but([2, 3, 6], 2, 6))
@pytest.mark.parametrize(("norm", "radius"), [("linf", 0.004), ("l2", 0.04)])
def test_a_linear_model_has_its_exact_robust_accuracy(norm, radius, classes):
    model = linear(classes)
    data = labelled(model, 60)
    settings = {"autoattack.queries": 50}
    results = run_unreported(model, data, "autoattack", norm=norm, eps=radius, settings=settings)
    robust = exact_distances(model, *data, norm) > radius
    assert list(by_image(results, "autoattack")[radius]) == list(robust)
    first_stage = results.records.query("attack == 'apgd-ce'")
    assert first_stage.queries.median() < 5  # an image leaves at its first success


def test_apgds_checkpoints():
    steps = checkpoint_gaps(100, torch.device("cpu")).nonzero().flatten().tolist()
    assert steps == [22, 41, 57, 70, 80, 87, 93, 99]


def test_uniforms_are_splitmix64():
    stream = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F, 0xF88BB8A8724C81EC]
    found = uniforms(torch.tensor([0, 0]), torch.tensor([0, 1]), 2).flatten()
    assert np.array_equal(found, [(number >> 40) / 2**24 for number in stream])
