"""A cascade that spends its passes on the images, and the classes, that are near the boundary.

An image is searched in rounds that grow. After each, its lowest margin is set against what a longer
search might still gain. That is estimated from how far the round's searches disagreed, so it is
small on a smooth model and large on a rugged one.
"""

import math
from functools import cache
from operator import attrgetter
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import Field
from torch import Tensor

from brittle.attacks.adaptive import AdaptiveCascade, History, Waves
from brittle.attacks.base import IterativeAttack, Targetable
from brittle.attacks.eot import PROGRESS, over_draws
from brittle.attacks.linearisation import ROUNDING, Linearisation
from brittle.attacks.margin_pgd import MarginPGD, MarginState
from brittle.attacks.search import Plan, Problem, Result, Search
from brittle.attacks.sparse_rs import SparseRS
from brittle.attacks.square import Square, SquareFromBest
from brittle.attacks.tiles import TileSearch
from brittle.core.tiles import Tiles
from brittle.threats.sparse import Sparse

A = TypeVar("A", bound=Targetable)
# The stages, as the records name them.
GRADIENT, TILES, RANDOM = "margin-pgd", "tile-search", "random-search"


class Round(NamedTuple):
    steps: int  # of each gradient search
    targets: tuple[int, ...]  # the ranks of the classes that it aims at from random starts
    refinements: int  # the most restarts from its best point, with a part of that drawn again
    tile_targets: int  # the classes that it aims at through a model's tiles, if there are any
    queries: int  # of random search from its best point; four times as many follow if those gain
    # Later rounds might gain this share of the margin that is lost so far, plus this many times
    # the disagreement. Both fall from round to round, since each costs about three times the last.
    share: float
    factor: float


FIRST = Round(6, (), 0, 1, 0, share=0.1, factor=2)
LATER = (
    Round(12, (0, 1, 2), 2, 2, 20, share=0.03, factor=4),
    Round(20, (0, 1, 2, 3, 0), 5, 2, 60, share=0.005, factor=1),
    Round(30, (0, 1, 2, 3, 4, 5, 0, 1, 0), 10, 3, 180, share=0, factor=0.15),
    Round(50, (0, 1, 2, 3, 4, 5, 6, 7, 8), 20, 3, 500, share=0, factor=0.02),
)
LAST_QUERIES = 5000  # the last round is Square alone, as AutoAttack runs it
TARGETED_STEPS, SPARSE_STEPS = 3, 2  # times as many in each search
GRADIENT_ERROR = 0.4  # against finite differences; past it, the gradient is not to be trusted


class End(NamedTuple):
    """How one gradient search ended."""

    pixels: Tensor  # its best point
    margin: float  # there, to the nearest class
    nearest: int
    target_margin: float
    disagreement: float  # with the lowest margin to its target that was known before


class Strong(AdaptiveCascade, Targetable):
    """Rounds of targeted PGD and random search, for as long as an image is near the boundary."""

    title = "Strong"
    revision = 2

    effort: float = Field(
        1, gt=0, description="at 2, an image twice as far from the boundary goes on"
    )

    def passes(self) -> float:
        return 100 * math.sqrt(self.effort)

    def method(self) -> str:
        steps, starts, restarts, queries = (
            "/".join(map(str, column))
            for column in zip(
                *((r.steps, len(r.targets), r.refinements, 5 * r.queries) for r in LATER),
                strict=True,
            )
        )
        return (
            "Each image is searched in rounds, from the largest radius down until it withstands "
            f"one. The first round is {FIRST.steps} steps of PGD on the margin, from the image and "
            "then to each of the three classes that a linear model ranks nearest. The next "
            f"{len(LATER)} have targeted searches of {steps} steps, from {starts} random starts "
            f"and up to {restarts} times from the best point, and up to {queries} queries of "
            f"Square's random search. The last is Square alone, with {LAST_QUERIES} queries. An "
            "image leaves once its margin is beyond what the disagreement between its searches "
            "leaves to gain, unless its gradient is zero or fails a finite-difference check."
        ) + self._variant()

    def _variant(self) -> str:
        text = ""
        if isinstance(self.threat, Sparse):
            text += (
                f" In this norm each search has {SPARSE_STEPS} times the steps and an exact "
                "projection, and Sparse-RS takes Square's place. A search from a random start "
                "begins in a wider ball, which shrinks."
            )
        if self.target:
            text += f" Every search aims at the target, with {TARGETED_STEPS} times the steps."
        return text

    def stages(self) -> dict[str, IterativeAttack[Any]]:
        last: IterativeAttack[Any] = self._like(Square, queries=LAST_QUERIES, fixed_schedule=True)
        if isinstance(self.threat, Sparse):
            last = self._like(SparseRS, queries=LAST_QUERIES)
        return {GRADIENT: self._like(MarginPGD), RANDOM: last}

    def on_a_random_model(self, problem: Problem, eps: float) -> Plan[Result]:
        """Searches of a fixed length, since a noisy margin can't say when to stop."""
        return over_draws(self.norm, self.target, self.effort, eps, self._random_search)

    def next_round(self, history: History, problem: Problem) -> Waves[None]:
        done = len(history.efforts)
        if done > len(LATER):
            is_sparse = isinstance(self.threat, Sparse)
            yield [Search(self.stages()[RANDOM], stage=RANDOM, judge_last=not is_sparse)]
            history.efforts.append(math.inf)
            return
        plan = (FIRST, *LATER)[done]
        tiles = problem.tiles if self.norm == "linf" else None
        before = history.margin
        searches = self._later(plan, history) if done else self._first(history, problem)
        ends, disagreement = yield from searches
        if tiles:
            ends, gain = yield from self._through_tiles(plan, history, ends, tiles)
            disagreement += gain
        if plan.queries:
            gain = yield from self._at_random(plan, history, min(ends, key=attrgetter("margin")))
            # What random search gains on the gradient is the surest sign of more to come.
            disagreement += 2 * gain + (before - history.margin) / 4
        # Less than this is rounding, and whether that comes to zero depends on the processor.
        disagreement = max(disagreement, ROUNDING * history.clean_margin)
        gain = plan.share * (history.clean_margin - history.margin) + plan.factor * disagreement
        if history.distrusts_gradient or not gain > 0:
            history.efforts.append(0)
        else:
            history.efforts.append(history.margin / gain)

    def _first(self, history: History, problem: Problem) -> Waves[tuple[list[End], float]]:
        """Search the three likeliest classes, and return how far a linear model was off."""
        (untargeted,) = yield [self._pgd(FIRST)]
        nearest, first_margin = int(untargeted.nearest), float(untargeted.margin)
        history.note(nearest, first_margin)
        predicted = yield from self._linearise(history, problem)
        if self.target:
            ends = yield from self._aim(FIRST, history, [nearest])
            return ends, ends[0].disagreement

        others = sorted(predicted.keys() - {nearest}, key=predicted.__getitem__)
        targets = [nearest, *others[:2]]
        ends = yield from self._aim(FIRST, history, targets)
        errors = [
            abs(end.target_margin - predicted.get(target, end.target_margin))
            for target, end in zip(targets, ends, strict=True)
        ]
        # The other classes keep the linear model's order, behind the nearest one.
        shift = min(history.margins[c] - predicted[c] for c in predicted.keys() & history.margins)
        for other in others:
            history.margins.setdefault(other, max(predicted[other] + shift, history.margin))
        return ends, fmean(errors) + first_margin - history.margin

    def _linearise(self, history: History, problem: Problem) -> Waves[dict[int, float]]:
        """Check the gradient, and return each class's lowest margin if the model were linear."""
        search = Search(self._like(Linearisation), stage=GRADIENT, judge_last=False)
        (linear,) = checks = yield [search]
        # One check can fail by straddling a kink. A rough model is known to fail them all.
        if float(linear.error) > GRADIENT_ERROR and not problem.rough_model:
            checks += yield [search, search]
            history.misled = median(float(check.error) for check in checks) > GRADIENT_ERROR
        history.clean_margin = float(linear.clean_margin)
        return dict(zip(linear.classes[0].tolist(), linear.predicted[0].tolist(), strict=True))

    def _later(self, plan: Round, history: History) -> Waves[tuple[list[End], float]]:
        """Run a round's gradient searches, and return how far they were from the earlier ones."""
        ranked = sorted(history.margins, key=history.margins.__getitem__)
        ends = yield from self._aim(plan, history, [ranked[r % len(ranked)] for r in plan.targets])
        best, fruitless = min(ends, key=lambda end: end.margin), 0
        for _ in range(plan.refinements):
            ends += yield from self._aim(plan, history, [best.nearest], best.pixels)
            fruitless = 0 if ends[-1].margin < (1 - PROGRESS) * best.margin else fruitless + 1
            best = min(best, ends[-1], key=lambda end: end.margin)
            if fruitless > plan.refinements // 3:
                break
        return ends, fmean(end.disagreement for end in ends)

    def _through_tiles(
        self, plan: Round, history: History, ends: list[End], tiles: Tiles
    ) -> Waves[tuple[list[End], float]]:
        """Go on from the best points through the model's tiles, and return what that gained."""
        best: dict[int, End] = {}
        for end in sorted(ends, key=attrgetter("margin")):
            best.setdefault(end.nearest, end)
        starts, attack = (
            list(best.values())[: plan.tile_targets],
            self._like(TileSearch, tiles=tiles),
        )
        before = history.margin
        states = yield [
            Search(
                attack,
                stage=TILES,
                judge_last=False,
                start=end.pixels,
                target=end.nearest,
                steps=plan.steps,
            )
            for end in starts
        ]
        found = [_noted(history, end.nearest, s) for end, s in zip(starts, states, strict=True)]
        return ends + found, before - history.margin

    def _at_random(self, plan: Round, history: History, best: End) -> Waves[float]:
        """Search at random from the best point, for longer if that gains, and return the gain."""
        pixels, margin = best.pixels, best.margin
        for queries in (plan.queries, 4 * plan.queries):
            (state,) = yield [self._random_search(queries, pixels)]
            pixels, margin = state.pixels[0], -float(state.loss)
            if not (margin < (1 - PROGRESS) * best.margin or history.distrusts_gradient):
                break
        history.note(best.nearest, margin)
        return max(0, best.margin - margin)

    def _aim(
        self, plan: Round, history: History, targets: list[int], start: Tensor | None = None
    ) -> Waves[list[End]]:
        """Aim at these classes side by side, from near `start` or else from random points."""
        states = yield [self._pgd(plan, target, start) for target in targets]
        return [_noted(history, *each) for each in zip(targets, states, strict=True)]

    def _pgd(self, plan: Round, target: int = -1, start: Tensor | None = None) -> Search:
        steps = plan.steps * (TARGETED_STEPS if self.target else 1)
        steps *= SPARSE_STEPS if isinstance(self.threat, Sparse) else 1
        attack = self._like(MarginPGD)
        return Search(
            attack, stage=GRADIENT, judge_last=False, start=start, target=target, steps=steps
        )

    def _random_search(self, queries: int, start: Tensor) -> Search:
        attack: IterativeAttack[Any]
        if isinstance(self.threat, Sparse):
            attack = self._like(SparseRS, queries=LAST_QUERIES)
        else:
            attack = self._like(SquareFromBest, queries=LAST_QUERIES, area=0.3)
        return Search(attack, stage=RANDOM, judge_last=False, start=start, steps=queries)

    def _like(self, kind: type[A], **settings: Any) -> A:
        """A stage in the same norm, with the same target."""
        return cast(A, _stage(kind, self.norm, self.target, **settings))


def _noted(history: History, target: int, state: MarginState) -> End:
    """Add a search's margins to the history."""
    margin, nearest, found = float(state.margin), int(state.nearest), float(state.target_margin)
    disagreement = abs(found - history.margins.get(target, found))
    history.note(target, found)
    history.note(nearest, margin)
    return End(state.best[0], margin, nearest, found, disagreement)


@cache
def _stage(kind: type[A], norm: str, target: str, **settings: Any) -> A:
    return kind(norm=norm, target=target, **settings)
