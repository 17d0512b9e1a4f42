"""A cascade that spends its passes on the images, and the classes, that are near the boundary.

An image is searched in rounds that grow. After each, its lowest margin is set against what a longer
search might still gain. That is estimated from how far the round's searches disagreed, so it is
small on a smooth model and large on a rugged one.
"""

import math
from collections.abc import Generator
from statistics import fmean, median
from typing import Any, NamedTuple, TypeVar

from pydantic import Field
from torch import Tensor

from brittle.attacks.apgd import APGD
from brittle.attacks.base import AdaptiveCascade, History, IterativeAttack, Stage, Targetable
from brittle.attacks.linearisation import ROUNDING, Linearisation
from brittle.attacks.margin_pgd import MarginPGD, Start
from brittle.attacks.pgd import PGD
from brittle.attacks.sparse_rs import SparseRS
from brittle.attacks.square import Square, SquareFromBest
from brittle.threats.sparse import Sparse

A = TypeVar("A", bound=Targetable)
GRADIENT, RANDOM = "margin-pgd", "random-search"  # the stages, as the records name them


class Round(NamedTuple):
    steps: int  # of each gradient search
    targets: tuple[int, ...]  # the ranks of the classes that it aims at from random starts
    refinements: int  # the most restarts from its best point, with a part of that drawn again
    queries: int  # of random search from its best point; four times as many follow if those gain
    # Later rounds might gain this share of the margin that is lost so far, plus this many times
    # the disagreement. Both fall from round to round, since each costs about three times the last.
    share: float
    factor: float


FIRST = Round(6, (), 0, 0, share=0.1, factor=2)
LATER = (
    Round(12, (0, 1, 2), 2, 20, share=0.03, factor=4),
    Round(20, (0, 1, 2, 3, 0), 5, 60, share=0.005, factor=1),
    Round(30, (0, 1, 2, 3, 4, 5, 0, 1, 0), 10, 180, share=0, factor=0.15),
    Round(50, (0, 1, 2, 3, 4, 5, 6, 7, 8), 20, 500, share=0, factor=0.02),
)
LAST_QUERIES = 5000  # the last round is Square alone, as AutoAttack runs it
TARGETED_STEPS, SPARSE_STEPS = 3, 2  # times as many in each search
RANDOM_MODEL_STEPS = 40
PROGRESS = 0.02  # of the margin: a search that gains less is not repeated for long
GRADIENT_ERROR = 0.4  # against finite differences; past it, the gradient is not to be trusted


class Result(NamedTuple):
    """How one gradient search ended."""

    pixels: Tensor  # its best point
    margin: float  # there, to the nearest class
    nearest: int
    target_margin: float
    disagreement: float  # with the lowest margin to its target that was known before


class Strong(AdaptiveCascade, Targetable):
    """Rounds of targeted PGD and random search, for as long as an image is near the boundary."""

    title = "Strong"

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
        return {GRADIENT: self._pgd(FIRST, "clean"), RANDOM: last}

    def stages_for_a_random_model(self) -> dict[str, IterativeAttack[Any]]:
        """Searches of a fixed length, since a noisy margin can't say when to stop."""
        sparse = isinstance(self.threat, Sparse)
        kind: Any = PGD if sparse else APGD
        steps = math.ceil(RANDOM_MODEL_STEPS * math.sqrt(self.effort))
        name = kind.title.lower()
        return {
            f"{name}-{loss}": self._like(kind, steps=steps, loss=loss) for loss in ("ce", "dlr")
        }

    def next_round(self, history: History) -> Generator[Stage, Any, None]:
        done = len(history.efforts)
        if done > len(LATER):
            yield Stage(RANDOM, self.stages()[RANDOM])
            history.efforts.append(math.inf)
            return
        plan = (FIRST, *LATER)[done]
        disagreement = yield from self._later(plan, history) if done else self._first(history)
        # Less than this is rounding, and whether that comes to zero depends on the processor.
        disagreement = max(disagreement, ROUNDING * history.clean_margin)
        gain = plan.share * (history.clean_margin - history.margin) + plan.factor * disagreement
        if history.distrusts_gradient or not gain > 0:
            history.efforts.append(0)
        else:
            history.efforts.append(history.margin / gain)

    def _first(self, history: History) -> Generator[Stage, Any, float]:
        """Search the three likeliest classes, and return how far a linear model was off."""
        untargeted = yield Stage(GRADIENT, self._pgd(FIRST, "clean"))
        nearest, first_margin = int(untargeted.nearest), float(untargeted.margin)
        history.note(nearest, first_margin)
        predicted = yield from self._linearise(history)
        if self.target:
            return (yield from self._aim(FIRST, history, nearest, "random")).disagreement

        others = sorted(predicted.keys() - {nearest}, key=predicted.__getitem__)
        errors = []
        for target in (nearest, *others[:2]):
            result = yield from self._aim(FIRST, history, target, "random")
            errors.append(abs(result.target_margin - predicted.get(target, result.target_margin)))
        # The other classes keep the linear model's order, behind the nearest one.
        shift = min(history.margins[c] - predicted[c] for c in predicted.keys() & history.margins)
        for other in others:
            history.margins.setdefault(other, max(predicted[other] + shift, history.margin))
        return fmean(errors) + first_margin - history.margin

    def _linearise(self, history: History) -> Generator[Stage, Any, dict[int, float]]:
        """Check the gradient, and return each class's lowest margin if the model were linear."""
        stage = Stage(GRADIENT, Linearisation(norm=self.norm))
        linear = yield stage
        errors = [float(linear.error)]
        if errors[0] > GRADIENT_ERROR:  # one check can fail by straddling a kink of the network
            errors += [float((yield stage).error), float((yield stage).error)]
        history.misled = median(errors) > GRADIENT_ERROR
        history.clean_margin = float(linear.clean_margin)
        return dict(zip(linear.classes[0].tolist(), linear.predicted[0].tolist(), strict=True))

    def _later(self, plan: Round, history: History) -> Generator[Stage, Any, float]:
        """Run one round, and return how far it was from the earlier ones."""
        ranked, before = sorted(history.margins, key=history.margins.__getitem__), history.margin
        results: list[Result] = []
        for rank in plan.targets:
            results.append(
                (yield from self._aim(plan, history, ranked[rank % len(ranked)], "random"))
            )
        best, fruitless = min(results, key=lambda result: result.margin), 0
        for _ in range(plan.refinements):
            results.append((yield from self._aim(plan, history, best.nearest, "best", best.pixels)))
            fruitless = 0 if results[-1].margin < (1 - PROGRESS) * best.margin else fruitless + 1
            best = min(best, results[-1], key=lambda result: result.margin)
            if fruitless > plan.refinements // 3:
                break

        pixels, margin = best.pixels, best.margin
        for queries in (plan.queries, 4 * plan.queries):
            state = yield Stage(RANDOM, self._random_search(queries), start=pixels)
            pixels, margin = state.pixels, -float(state.loss)
            if not (margin < (1 - PROGRESS) * best.margin or history.distrusts_gradient):
                break
        history.note(best.nearest, margin)
        # What random search gains on the gradient is the surest sign of more to come.
        gains = 2 * max(0, best.margin - margin) + (before - history.margin) / 4
        return fmean(result.disagreement for result in results) + gains

    def _aim(
        self,
        plan: Round,
        history: History,
        target: int,
        start_at: Start,
        best: Tensor | None = None,
    ) -> Generator[Stage, Any, Result]:
        state = yield Stage(GRADIENT, self._pgd(plan, start_at), target, best)
        margin, nearest, found = float(state.margin), int(state.nearest), float(state.target_margin)
        disagreement = abs(found - history.margins.get(target, found))
        history.note(target, found)
        history.note(nearest, margin)
        return Result(state.best, margin, nearest, found, disagreement)

    def _pgd(self, plan: Round, start_at: Start) -> MarginPGD:
        longer = TARGETED_STEPS if self.target else 1
        longer *= SPARSE_STEPS if isinstance(self.threat, Sparse) else 1
        return self._like(MarginPGD, steps=longer * plan.steps, start_at=start_at)

    def _random_search(self, queries: int) -> IterativeAttack[Any]:
        if isinstance(self.threat, Sparse):
            return self._like(SparseRS, queries=queries)
        return self._like(SquareFromBest, queries=queries, area=0.3)

    def _like(self, kind: type[A], **settings: Any) -> A:
        """A stage in the same norm, with the same target."""
        return kind(norm=self.norm, target=self.target, **settings)
