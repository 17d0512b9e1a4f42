"""The toy's multistart search, on models whose least distance has a closed form."""

import numpy as np
import pytest
import torch
from torch import nn
from toys import run_unanalysed

from brittle.paper.toy.multistart import Multistart
from brittle.paper.toy.stripes import stripes

SIZE = 96
IMAGES = stripes(SIZE)


class Boundary(nn.Module):
    """Fooled where `excess(change)` is positive, the change being from the vertical stripe."""

    def __init__(self, excess):
        super().__init__()
        self.excess = excess

    def forward(self, pixels):
        excess = self.excess(pixels - IMAGES[0])
        return torch.stack([-excess, excess], 1)


def darkening(change, rows, columns):
    """How far the change goes along the unit vector that darkens this rectangle evenly."""
    area = change[:, :, rows, columns].flatten(1)
    return -area.sum(1) / area.shape[1] ** 0.5


def left(change):
    return darkening(change, slice(46, 50), slice(0, 32))  # a patch of the horizontal stripe


def right(change):
    return darkening(change, slice(46, 50), slice(64, 96))


def distances(excess, labels=(0,), **arguments):
    records = run_unanalysed(
        Boundary(excess),
        (IMAGES[list(labels)], torch.tensor(labels)),
        studies=["ddn"],
        attacks={"multistart": Multistart},
        norm="l2",
        **arguments,
    ).records
    return {study: rows.distance.to_numpy() for study, rows in records.groupby("study")}


def test_it_finds_a_near_boundary_that_the_images_gradient_does_not_point_to():
    def excess(change):
        return torch.maximum(right(change) - 8, 10 * (left(change) - 1).relu() - 10)

    found = distances(excess)
    assert found["ddn"] == pytest.approx(8, rel=0.01)
    assert found["multistart"] == pytest.approx(2, rel=0.005)


def test_it_leaves_the_minimum_that_the_line_between_the_images_leads_to():
    # That line meets the farther boundary first.
    def excess(change):
        both = (left(change) + right(change)) / 2**0.5
        return torch.maximum(both - 3.6, 10 * (left(change) - 2.2).relu() - 10)

    assert distances(excess, settings={"multistart.starts": 1})["multistart"] > 3.59
    assert distances(excess)["multistart"] == pytest.approx(3.2, rel=0.005)


@pytest.mark.parametrize("scale", [0.01, 1])
def test_it_converges_on_a_corner_at_any_scale(scale):
    def excess(change):
        return torch.minimum(left(change) - 3 * scale, right(change) - 4 * scale)

    assert distances(excess)["multistart"] == pytest.approx(5 * scale, rel=0.005)


def test_it_converges_where_most_of_the_gradient_points_out_of_the_range():
    def excess(change):
        return left(change) + 20 * darkening(change, slice(0, 32), slice(46, 50)) - 3

    assert distances(excess)["multistart"] == pytest.approx(3, rel=0.005)


def test_it_finds_an_example_with_no_gradient_at_all():
    def excess(change):
        return (left(change) - 3).sign() - 0.5

    # At worst it is where the line between the images crosses the boundary.
    apart = IMAGES[1:] - IMAGES[0]
    assert 3 <= distances(excess)["multistart"] <= 1.005 * 3 * float(apart.norm() / left(apart))


def test_an_images_result_does_not_depend_on_its_batch():
    def excess(change):
        return torch.minimum(left(change) - 3, right(change) - 4)

    short = {"multistart.starts": 4, "multistart.steps": 5}
    alone, together = (
        distances(excess, (0, 1), batch_size=size, settings=short)["multistart"] for size in (1, 2)
    )
    assert np.isfinite(alone).all() and alone == pytest.approx(together, rel=1e-4)
