"""A cascade that chooses each image's next searches from what the earlier ones found."""

import math
from abc import abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from brittle.attacks.base import Cascade
from brittle.attacks.search import Plan, Problem, Result, Results, Search
from brittle.core.records import Status


@dataclass
class History:
    """What an adaptive cascade has learnt of one image at one radius. It is stored as JSON."""

    clean_margin: float = math.inf
    margins: dict[int, float] = field(default_factory=dict)  # the lowest to each class
    gain: float = 0  # what the last round left to gain, by its estimate
    first_gain: float = 0  # the same by the linear model
    is_smooth: bool = False  # searches for one class end at about the same margin
    misled: bool = False  # the gradient disagreed with finite differences
    zero_gradient: bool = False
    failed: bool = False  # a search met NaN
    passes: list[int] = field(default_factory=list)  # spent by the end of each round
    efforts: list[float] = field(default_factory=list)  # needed to go on after each round

    @classmethod
    def restore(cls, margins: dict[str, float], **others: Any) -> Self:
        return cls(margins={int(key): margin for key, margin in margins.items()}, **others)

    @property
    def margin(self) -> float:
        return min(self.margins.values(), default=math.inf)

    @property
    def distrusts_gradient(self) -> bool:
        return self.misled or self.zero_gradient or self.failed

    def note(self, target: int, margin: float) -> None:
        self.margins[target] = min(self.margins.get(target, math.inf), margin)


class AdaptiveCascade(Cascade):
    """Searches each image in rounds, for as long as its effort allows."""

    effort: float

    @abstractmethod
    def next_round(self, history: History, problem: Problem) -> Plan[None]:
        """Run one round, and add what it finds to `history`. Its searches need no radius."""

    def plan(self, problem: Problem) -> Plan[Results]:
        """Go down the radii until the image withstands one, which settles all the smaller ones.

        Each result's `state` is its history, from which a higher effort can go on.
        """
        if problem.random_model:
            return (yield from super().plan(problem))
        results = {}
        for eps in reversed(problem.radii):
            if 0 < eps < problem.known.broken_at:
                history = deepcopy(problem.known.states.get(eps, History()))
                result = results[eps] = yield from self._rounds(problem, eps, history)
                result.state, result.zero_gradient = history, history.zero_gradient
                if not (result.fooled or result.failed):
                    break
                # A later run at a higher effort has no such point, and must get the same results.
                problem = problem._replace(known=problem.known._replace(start=None))
        return results

    def _rounds(self, problem: Problem, eps: float, history: History) -> Plan[Result]:
        """Run rounds at one radius, up to the first example. `queries` has backward passes too."""
        passes, nearest = max(history.passes, default=0), Result()
        while max(history.efforts, default=0) <= self.effort:
            waves, name, attempts = (
                self.next_round(history, problem),
                f"round {len(history.efforts)}",
                count(),
            )
            wave = next(waves, None)
            while wave:
                results = yield [
                    search._replace(
                        eps=eps, stage=name, attempt=next(attempts), stop_early=problem.stop_early
                    )
                    for search in wave
                ]
                passes += sum(result.queries + result.gradients for result in results)
                history.zero_gradient |= any(result.zero_gradient for result in results)
                history.failed |= any(result.failed for result in results)
                for search, result in zip(wave, results, strict=True):
                    if result.fooled:
                        result.attack, result.queries, result.probes = search.stage, passes, 0
                        return result
                    if result.best is not None and result.margin < nearest.margin:
                        nearest = result
                wave = _send(waves, results)
            history.passes.append(passes)
            if nearest.margin < 0:  # only searches that take all their steps get past an example
                break
        status = Status.NUMERICAL_FAILURE if history.failed else Status.OK
        distance = None if history.failed else 0.0
        return Result(
            status, distance=distance, queries=passes, best=nearest.best, margin=nearest.margin
        )


def _send(waves: Plan[None], results: list[Result]) -> list[Search] | None:
    try:
        return waves.send(results)
    except StopIteration:
        return None
