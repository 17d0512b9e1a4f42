"""What passes between an attack's plan and the engine: searches go down, and results come back."""

import math
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor

from brittle.core.records import Status
from brittle.core.tiles import Tiles

if TYPE_CHECKING:
    from brittle.attacks.base import IterativeAttack

T = TypeVar("T")


class Search(NamedTuple):
    """One run of an attack on one image, which the engine gives one row of a batch."""

    attack: "IterativeAttack[Any]"
    eps: float = math.inf
    stage: str = ""  # with the radius, the attempt and the image, this seeds the search
    attempt: int = 0
    stop_early: bool = True  # at its first example
    judge_last: bool = True  # otherwise a search that finds no example returns its last state
    start: Tensor | None = None
    is_largest_eps: bool = True
    target: int = -1
    steps: int = 0  # in place of the attack's own number, if the attack allows that
    draws: int = 0  # for each query of a random model, in place of its usual number
    in_fp32: bool = False  # even if its attack tolerates half precision


@dataclass(slots=True)
class Result:
    """How a search ended. Only the judge sets `fooled`."""

    status: Status = Status.OK
    prediction: int | None = None  # None if nothing was judged, so that the clean one stands
    fooled: bool = False
    confidence: float | None = None  # the probability of the prediction, if the model gives scores
    distance: float | None = None
    pixels: Tensor | None = None  # those that were judged, if the threat allows them
    margin: float = math.inf  # by which the model withstood `best`, or else `pixels`
    parameters: list[float] | None = None  # of a patch or a rotation
    drawn: list[int] | None = None  # a random model's fresh answers; `prediction` is the commonest
    selection_score: float | None = None  # on other draws; the lowest is the best example
    levels: Tensor | None = None  # the example in 8 bits, if the run asks for that
    fooled_in_8_bits: bool | None = None
    best: Tensor | None = None  # the candidate nearest to a success, if the run keeps that

    attack: str = ""  # the stage that the result is from
    queries: int = 0
    probes: int = 0  # those of the queries that only measured a slope
    gradients: int = 0
    zero_gradient: bool = False
    rejected: bool = False  # the judge turned down an example that the search had found
    in_half: bool = False  # the logits behind its state were rounded to half precision
    trace: list[float] | None = None  # the best distance at each of TRACE_MARKS
    state: Any = None

    @property
    def failed(self) -> bool:
        return self.status is Status.NUMERICAL_FAILURE


class Known(NamedTuple):
    """What earlier runs found for one image."""

    broken_at: float = math.inf  # the least radius that has an example
    done: Collection[float] = ()  # the radii that need no search
    states: Mapping[float, Any] = {}  # what the same plan left at a radius, to go on from
    start: Callable[[], Tensor] | None = None  # gives the best point of another attack's search


class Problem(NamedTuple):
    """What an attack is asked to do with one image."""

    name: str  # the attack's, in its results and seeds
    radii: tuple[float, ...]  # ascending
    classes: int
    random_model: bool = False
    stop_early: bool = True  # a search ends at its first example, which serves all larger radii
    known: Known = Known()
    rough_model: bool = False  # its gradient works, though it fails finite differences
    tiles: Tiles | None = None  # that a step before its network treats one by one

    def open_radii(self) -> list[float]:
        """The radii that are not done. Only a random model has an accuracy to measure at 0."""
        left = (eps for eps in self.radii if eps not in self.known.done)
        return [eps for eps in left if eps > 0 or self.random_model]


# A plan yields a wave of searches, which run side by side, and is sent their results in that order.
# Searches that stop early race: the example that took the fewest queries ends them all.
Plan = Generator[list[Search], list[Result], T]
Results = dict[float, Result]  # by radius
