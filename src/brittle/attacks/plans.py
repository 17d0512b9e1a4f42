"""The orders in which attacks run their searches. Each is written as if its image ran alone."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from brittle.attacks.search import Plan, Problem, Result, Results, Search
from brittle.core.records import Status

if TYPE_CHECKING:
    from brittle.attacks.base import IterativeAttack

Stages = Mapping[str, "IterativeAttack[Any]"]
UNJUDGED = (Status.NUMERICAL_FAILURE, Status.INVALID)


def sweep(stages: Stages, problem: Problem) -> Plan[Results]:
    """Search each radius, the smallest first, until one has an example."""
    results, start = {}, None
    for eps in problem.open_radii():
        if eps > problem.known.broken_at:
            break
        result = results[eps] = yield from cascade(stages, problem, eps, start)
        # An example that doesn't survive as a PNG leaves a larger radius to find a better one.
        if result.fooled and result.fooled_in_8_bits is not False:
            break
        if result.pixels is not None:
            start = result.pixels
    return results


def each_radius_alone(stages: Stages, problem: Problem) -> Plan[Results]:
    """Search all the radii side by side, with nothing carried from one to another."""
    return side_by_side({eps: cascade(stages, problem, eps) for eps in problem.open_radii()})


def side_by_side(plans: Mapping[float, Plan[Result]]) -> Plan[Results]:
    """Join the waves of several radii's plans. None of their searches may stop early."""
    waves, results = {eps: next(plan) for eps, plan in plans.items()}, {}
    while waves:
        answers = iter((yield [search for wave in waves.values() for search in wave]))
        for eps in list(waves):
            own = [next(answers) for _ in waves.pop(eps)]
            try:
                waves[eps] = plans[eps].send(own)
            except StopIteration as end:
                results[eps] = end.value
    return results


def cascade(
    stages: Stages, problem: Problem, eps: float, start: Tensor | None = None
) -> Plan[Result]:
    """Run the stages in turn at one radius, up to the first that finds an example."""
    tried, is_largest = [], eps == problem.radii[-1]
    for name, attack in stages.items():
        own_start = start if attack.warm_starts else None
        searches = [
            Search(attack, eps, name, attempt, problem.stop_early, True, own_start, is_largest)
            for attempt in range(attack.attempts(problem.classes))
        ]
        # The first attempt breaks most images, so the others wait for it.
        for wave in filter(None, (searches[:1], searches[1:])):
            results = yield wave
            tried += results
            for result in results:
                if result.fooled:
                    result.attack = name
                    return with_totals(result, tried)
    # An image that a search couldn't finish hasn't withstood that search.
    unjudged = (result for result in tried if result.status in UNJUDGED)
    return with_totals(next(unjudged, tried[-1]), tried)


def every_search(stages: Stages, problem: Problem, eps: float) -> Plan[Result]:
    """On a random model, run every search to its end, and keep the best example by other draws."""
    wave = [
        Search(attack, eps, name, attempt, stop_early=False)
        for name, attack in stages.items()
        for attempt in range(attack.attempts(problem.classes))
    ]
    results = yield wave
    for search, result in zip(wave, results, strict=True):
        result.attack = search.stage
    return with_totals(strongest(results), results)


def last_iterates(attack: "IterativeAttack[Any]", radii: Sequence[float]) -> Plan[Results]:
    """Take every step at each radius, and judge nothing. Each result has its last state."""
    results = yield [Search(attack, eps, stop_early=False, judge_last=False) for eps in radii]
    return dict(zip(radii, results, strict=True))


def strongest(results: Sequence[Result]) -> Result:
    """The best of one image's examples on a random model, unless one of them has no score."""
    return min(results, key=lambda r: -1 if r.selection_score is None else r.selection_score)


def with_totals(deciding: Result, tried: Sequence[Result]) -> Result:
    """Charge one result for all these searches, and give it the best point that they kept."""
    if len(tried) > 1:
        deciding.queries = sum(result.queries for result in tried)
        deciding.probes = sum(result.probes for result in tried)
        deciding.gradients = sum(result.gradients for result in tried)
        deciding.zero_gradient = any(result.zero_gradient for result in tried)
        kept = [result for result in tried if result.best is not None]
        if kept and not deciding.fooled:
            nearest = min(kept, key=lambda result: result.margin)
            deciding.best, deciding.margin = nearest.best, nearest.margin
    return deciding
