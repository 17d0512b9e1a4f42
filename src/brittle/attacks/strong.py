"""A cascade that spends its passes on the images, and the classes, that are near the boundary.

An image is searched in rounds that grow. After each, its lowest margin is set against what a longer
search might still gain. Where the model is smooth around the image, all searches approach one
optimum, and their trend gives that estimate. Elsewhere it comes from how far they disagreed.
"""

import math
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar, cast

from pydantic import Field
from torch import Tensor

from brittle.attacks.adaptive import AdaptiveCascade, History
from brittle.attacks.base import IterativeAttack, Targetable
from brittle.attacks.eot import PROGRESS, over_draws
from brittle.attacks.first_estimate import (
    estimate_after_a_search,
    first_estimate,
    is_curved,
    is_predictable,
    looks_smooth,
)
from brittle.attacks.linearisation import ROUNDING, Linearisation, Linearised
from brittle.attacks.margin_pgd import MarginPGD, Margins, MarginState
from brittle.attacks.rounds import FIRST, LATER, SPARSE, Round
from brittle.attacks.search import Plan, Problem, Result, Search
from brittle.attacks.sparse_rs import SparseRS
from brittle.attacks.square import Square, SquareFromBest
from brittle.attacks.tiles import TileSearch
from brittle.core.tensors import TINY
from brittle.core.tiles import Tiles
from brittle.threats.sparse import Sparse

A = TypeVar("A", bound=Targetable)
# The stages, as the records name them.
GRADIENT, TILES, RANDOM = "margin-pgd", "tile-search", "random-search"
LAST_QUERIES = 5000  # the last round is Square alone, as AutoAttack runs it
TARGETED_STEPS = 3  # times as many in each search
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
    revision = 4

    effort: float = Field(
        1, gt=0, description="at 2, an image twice as far from the boundary goes on"
    )

    def passes(self) -> float:
        return 50 * math.sqrt(self.effort)

    def method(self) -> str:
        later = self._later()
        steps, starts, restarts, queries = (
            "/".join(map(str, column))
            for column in zip(
                *((r.steps, len(r.targets), r.waves * r.width, 5 * r.queries) for r in later),
                strict=True,
            )
        )
        return (
            "Each image is searched in rounds, from the largest radius down until it withstands "
            "one. The first round goes on from quick PGD's last point, or else takes "
            f"{FIRST.steps} steps of PGD on the margin, and ranks nine classes by a linear model. "
            f"The next {len(LATER)} have targeted searches of {steps} steps, from {starts} random "
            f"starts and up to {restarts} times from the best point, and up to {queries} queries "
            f"of Square's random search. The last is Square alone, with {LAST_QUERIES} queries. An "
            "image leaves once its margin is beyond what the disagreement between its searches "
            "leaves to gain, unless its gradient is zero or fails a finite-difference check."
        ) + self._variant()

    def _variant(self) -> str:
        text = ""
        if self._may_be_smooth:
            text += (
                " Where the linear model fits at the best point, and either the gradient hardly "
                "turns on the way there or the model sees a large image, only the classes within "
                "reach are searched, with no random search, and the trend decides."
            )
        if isinstance(self.threat, Sparse):
            text += (
                " In this norm each step has an exact projection, and Sparse-RS takes Square's "
                "place. A search from a random start begins in a wider ball, which shrinks."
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

    def next_round(self, history: History, problem: Problem) -> Plan[None]:
        done = len(history.efforts)
        if done > len(LATER):
            is_sparse = isinstance(self.threat, Sparse)
            yield [Search(self.stages()[RANDOM], stage=RANDOM, judge_last=not is_sparse)]
            history.efforts.append(math.inf)
            return
        if not done:
            gain = yield from self._first(history, problem)
        elif history.is_smooth and not history.distrusts_gradient:
            gain = yield from self._smooth(self._later()[done - 1], history)
        else:
            gain = yield from self._rugged(self._later()[done - 1], history, problem)
        history.gain = gain
        if history.distrusts_gradient or math.isnan(gain):
            history.efforts.append(0)
        elif history.is_smooth and done == len(LATER):  # random search can't beat its gradient
            history.efforts.append(math.inf)
        else:
            # Less than this is rounding, and whether that comes to zero depends on the processor.
            history.efforts.append(
                history.margin / max(gain, ROUNDING * history.clean_margin, TINY)
            )

    def _later(self) -> Sequence[Round]:
        if not isinstance(self.threat, Sparse):
            return LATER
        return [
            plan._replace(steps=steps, targets=tuple(range(targets)), waves=waves, queries=queries)
            for plan, (steps, targets, waves, queries) in zip(LATER, SPARSE, strict=False)
        ]

    def _first(self, history: History, problem: Problem) -> Plan[float]:
        """Set a linear model against the best point of one search, and estimate the gain."""
        if problem.known.start:
            start = problem.known.start()
        else:
            start = (yield from self._aim(FIRST, history, [-1]))[0].pixels
        search = Search(self._like(Linearisation), stage=GRADIENT, judge_last=False, start=start)
        checks = yield [search]
        linear: Linearised = checks[0].state
        is_exact = float(linear.error) <= GRADIENT_ERROR
        # One check can fail by straddling a kink. A rough model is known to fail them all.
        if not (is_exact or problem.rough_model):
            checks += yield [search, search]
            history.misled = median(float(c.state.error) for c in checks) > GRADIENT_ERROR
        nearest, margin = int(linear.nearest), float(linear.margin)
        history.clean_margin = float(linear.clean_margin)
        history.note(nearest, margin)
        gain = math.inf if self.target else first_estimate(linear, history)
        has_jumps = problem.rough_model or problem.tiles or is_curved(linear)
        is_linear = is_exact and self._may_be_smooth and not has_jumps
        history.is_smooth = is_linear and looks_smooth(linear)
        gain = gain if is_linear else math.inf
        if problem.known.start and margin < gain:
            yield from self._aim(FIRST, history, [-1], linear.pixels[0])
            if history.is_smooth and is_predictable(linear):
                gain = min(gain, estimate_after_a_search(linear, history.margin))
        return gain

    @property
    def _may_be_smooth(self) -> bool:
        return not (self.target or isinstance(self.threat, Sparse))

    def _smooth(self, plan: Round, history: History) -> Plan[float]:
        """Search each class that is within reach once, and estimate the gain by the trend."""
        before, reach = history.margin, history.margin + history.gain
        targets = [c for c in dict.fromkeys(_targets(plan, history)) if history.margins[c] <= reach]
        ends = yield from self._aim(plan, history, targets)
        yield from self._refine(plan._replace(waves=plan.waves // 2, width=1), history, ends)
        trend = before - history.margin
        return trend + ends[0].disagreement + plan.smooth_share * history.first_gain

    def _rugged(self, plan: Round, history: History, problem: Problem) -> Plan[float]:
        """Run every kind of search, and estimate the gain by how far they disagree."""
        before = history.margin
        ends = yield from self._aim(plan, history, _targets(plan, history))
        ends += yield from self._refine(plan, history, ends)
        disagreement = fmean(end.disagreement for end in ends)
        if problem.tiles and self.norm == "linf":
            ends, gain = yield from self._through_tiles(plan, history, ends, problem.tiles)
            disagreement += gain
        if plan.queries:
            gain = yield from self._at_random(plan, history, min(ends, key=attrgetter("margin")))
            # What random search gains on the gradient is the surest sign of more to come.
            disagreement += 2 * gain
        disagreement += (before - history.margin) / 4
        return plan.share * (history.clean_margin - history.margin) + plan.factor * disagreement

    def _refine(self, plan: Round, history: History, ends: list[End]) -> Plan[list[End]]:
        """Restart from the best point in waves, for as long as they lower the margin."""
        best, found, fruitless = min(ends, key=attrgetter("margin")), list[End](), 0
        for _ in range(plan.waves):
            found += yield from self._aim(plan, history, [best.nearest] * plan.width, best.pixels)
            before, best = best, min(best, *found, key=attrgetter("margin"))
            fruitless = 0 if best.margin < (1 - PROGRESS) * before.margin else fruitless + 1
            if fruitless > plan.waves // 4:
                break
        return found

    def _through_tiles(
        self, plan: Round, history: History, ends: list[End], tiles: Tiles
    ) -> Plan[tuple[list[End], float]]:
        """Go on from the best points through the model's tiles, and return what that gained."""
        best: dict[int, End] = {}
        for end in sorted(ends, key=attrgetter("margin")):
            best.setdefault(end.nearest, end)
        starts, attack = (
            list(best.values())[: plan.tile_targets],
            self._like(TileSearch, tiles=tiles),
        )
        before = history.margin
        results = yield [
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
        found = [
            _noted(history, end.nearest, r.state) for end, r in zip(starts, results, strict=True)
        ]
        return ends + found, before - history.margin

    def _at_random(self, plan: Round, history: History, best: End) -> Plan[float]:
        """Search at random from the best point, for longer if that gains, and return the gain."""
        pixels, margin = best.pixels, best.margin
        for queries in (plan.queries, 4 * plan.queries):
            (result,) = yield [self._random_search(queries, pixels)]
            pixels, margin = result.state.pixels[0], -float(result.state.loss)
            if not (margin < (1 - PROGRESS) * best.margin or history.distrusts_gradient):
                break
        history.note(best.nearest, margin)
        return max(0, best.margin - margin)

    def _aim(
        self, plan: Round, history: History, targets: list[int], start: Tensor | None = None
    ) -> Plan[list[End]]:
        """Aim at these classes side by side, from near `start` or else from random points."""
        results = yield [self._pgd(plan, target, start) for target in targets]
        if any(result.in_half for result in results):  # whose rounding can exceed a whole margin
            read = Search(self._like(Margins), stage=GRADIENT, judge_last=False)
            rounded = [result.state.target_margin for result in results]
            results = yield [read._replace(start=result.state.best[0]) for result in results]
            for result, to_target in zip(results, rounded, strict=True):  # it only ranks classes
                result.state.target_margin = to_target.maximum(result.state.margin)
        return [_noted(history, c, r.state) for c, r in zip(targets, results, strict=True)]

    def _pgd(self, plan: Round, target: int, start: Tensor | None) -> Search:
        steps = plan.steps * (TARGETED_STEPS if self.target else 1)
        search = Search(self._like(MarginPGD), stage=GRADIENT, judge_last=False, start=start)
        return search._replace(target=target, steps=steps, in_fp32=plan.in_fp32)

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


def _targets(plan: Round, history: History) -> list[int]:
    ranked = sorted(history.margins, key=history.margins.__getitem__)
    return [ranked[rank % len(ranked)] for rank in plan.targets]


def _noted(history: History, target: int, state: MarginState) -> End:
    """Add a search's margins to the history."""
    margin, nearest, found = float(state.margin), int(state.nearest), float(state.target_margin)
    disagreement = abs(found - history.margins.get(target, found))
    if target >= 0:
        history.note(target, found)
    history.note(nearest, margin)
    return End(state.best[0], margin, nearest, found, disagreement)


@cache
def _stage(kind: type[A], norm: str, target: str, **settings: Any) -> A:
    return kind(norm=norm, target=target, **settings)
