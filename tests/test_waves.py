"""An image's searches run side by side, and which of them wins doesn't depend on the batch."""

from itertools import chain

import pandas as pd
import pytest
import torch
from toys import Wrapped, labelled, linear, rugged, run_unanalysed

from brittle.attacks.base import FixedEpsilonAttack, State
from brittle.attacks.search import Search
from brittle.engine.model import Model
from brittle.engine.pool import RunOptions
from brittle.engine.rows import Image
from brittle.engine.run import run

GREY = torch.full((3, 8, 8), 0.5)


class Timed(FixedEpsilonAttack[State]):
    """Asks about the clean image until its step `batch.steps`, and then about a bright one."""

    def start(self, model, batch):
        return State(batch.clean, torch.zeros_like(batch.label))

    def step(self, model, batch, state):
        state.step = state.step + 1
        brighter = (state.step == batch.steps) * (0.05 + batch.attempt / 1000)
        state.pixels = batch.clean + brighter.view(-1, 1, 1, 1)
        model.query(state.pixels)
        return state.step >= 30


def race(steps, batch_size, stop_early=True):
    """The results of one wave, and the rows of each call of the model."""
    calls = []

    def forward(_, images):
        calls.append(len(images))
        return torch.stack([torch.full((len(images),), 0.52), images.mean((1, 2, 3))], 1)

    def plan():
        wave = [Search(Timed(), 0.1, "", i, stop_early, steps=n) for i, n in enumerate(steps)]
        return (yield wave)

    model = Model(Wrapped(torch.nn.Identity(), forward), GREY[None], batch_size)
    assert model.outputs.classes == 2 and calls.pop()
    image = Image("grey", 0, 0, lambda: GREY)
    ((_, results),) = chain.from_iterable(run(model, [(image, plan())], RunOptions()))
    return results, calls


@pytest.mark.parametrize("batch_size", [1, 2, 3, 200])
def test_the_earliest_example_wins_and_the_others_are_charged_up_to_it(batch_size):
    results, _ = race([9, 99, 4, 4, 6], batch_size)
    assert [result.fooled for result in results] == [False, False, True, False, False]
    assert [result.queries for result in results] == [4] * 5
    assert results[2].distance == pytest.approx(0.052)


def test_a_wave_takes_the_calls_of_one_search_and_ends_with_its_winner():
    assert race([9, 99, 4, 6], 8)[1] == [4, 4, 4, 4, 1]  # the last is the judge's
    assert race([99, 99, 99], 8)[1] == [3] * 31


def test_searches_that_take_all_their_steps_do_not_race():
    results, _ = race([30, 4, 30], 2, stop_early=False)
    assert [(r.fooled, r.queries) for r in results] == [(True, 30), (False, 30), (True, 30)]


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize(
    ("study", "settings"),
    [
        ("pgd", {"pgd.restarts": 6, "pgd.steps": 4, "pgd.travel": 0.3}),
        ("strong", {"strong.effort": 30}),
    ],
)
def test_waves_give_the_same_records_in_any_batch(study, settings):
    given = rugged(), labelled(rugged(), 40), study
    first, *others = (
        run_unanalysed(*given, eps=0.008, settings=settings, batch_size=size).records
        for size in (2, 5, 200)
    )
    later = first.query("study == @study and not correct").queries > (4 if study == "pgd" else 30)
    assert later.any()  # some example came from a wave
    for other in others:
        pd.testing.assert_frame_equal(first, other, rtol=1e-4)


def test_the_papers_radii_share_their_calls():
    sizes = []
    model = Wrapped(linear(), lambda net, images: sizes.append(len(images)) or net(images))
    run_unanalysed(model, labelled(linear(), 3), "pgd", protocol="paper", eps=[0.01, 0.02, 0.03])
    assert sizes[-21:] == [9] * 21
