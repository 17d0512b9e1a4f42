"""One image's searches under an iterative attack, written as if the image ran alone."""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from brittle.attacks.base import Attack, Cascade, IterativeAttack, MinimizationAttack
from brittle.core.records import ImageResult, Status
from brittle.engine.judge import FAILED, judge, strongest
from brittle.engine.model_runner import ModelRunner
from brittle.engine.oracle import Outcome
from brittle.engine.outcomes import image_result, keep_fragile_examples, needs_attack, unattacked
from brittle.engine.pool import Search
from brittle.engine.scheduler import Request, Searches, run_together
from brittle.engine.task import Row, Sample, Task
from brittle.threats.linf import LINF

Stages = Mapping[str, IterativeAttack[Any]]
UNJUDGED = (Status.NUMERICAL_FAILURE, Status.INVALID)


def stages_of(attack: Any, name: str, random_model: bool = False) -> Stages:
    if not isinstance(attack, Cascade):
        return {name: attack}
    return attack.stages_for_a_random_model() if random_model else attack.stages()


@keep_fragile_examples
def run_sweep(
    attack: Attack, shortcuts: bool, runner: ModelRunner, task: Task
) -> Iterator[list[ImageResult]]:
    searches = (ImageSearch(runner, task, sample, shortcuts) for sample in task.samples)
    if runner.exact.draws:
        stages = stages_of(attack, task.about.study, random_model=True)
        return run_together(runner, task, (search.on_a_random_model(stages) for search in searches))
    stages = stages_of(attack, task.about.study)
    return run_together(runner, task, (search.sweep(stages) for search in searches))


@keep_fragile_examples
def run_minimization(
    attack: MinimizationAttack[Any], shortcuts: bool, runner: ModelRunner, task: Task
) -> Iterator[list[ImageResult]]:
    searches = (ImageSearch(runner, task, sample, shortcuts) for sample in task.samples)
    return run_together(runner, task, (search.minimize(attack) for search in searches))


@dataclass
class ImageSearch:
    """Each method yields the searches that it needs, and is sent their outcomes.

    With `shortcuts`, a clean error isn't attacked, a search runs on the optimised copy and stops at
    its first example, and that example serves every larger radius.
    """

    runner: ModelRunner
    task: Task
    sample: Sample
    shortcuts: bool

    @cached_property
    def clean(self) -> Tensor:
        return self.runner.pixels([self.sample.item])

    def sweep(self, stages: Stages) -> Searches:
        """Search each radius, the smallest first. `task.inputs` has any records that exist."""
        runner, task, sample = self.runner, self.task, self.sample
        if not needs_attack(sample, self.shortcuts):
            return image_result(
                runner, task, sample, dict.fromkeys(task.epsilons, unattacked(sample))
            )
        result, broken, previous = ImageResult(), None, self.clean
        for eps in task.about.radii:
            record = (task.inputs or {}).get((sample.item.id, eps))
            # An example that doesn't survive as a PNG leaves a larger radius to find a better one.
            if broken and broken.png_fooled is not False:
                record = replace(broken, eps=eps, queries=0, probes=0, zero_gradient=False)
            elif record is None:
                searches = self._cascade(stages, eps, previous)
                outcome = (yield from searches) if eps else unattacked(sample)
                if self.shortcuts and outcome.evaluation.pixels is not None:
                    previous = outcome.evaluation.pixels[None]
                found = image_result(runner, task, sample, {eps: outcome}, self.clean)
                result.files |= found.files
                (record,), result.example = found.records, result.example or found.example
            if broken and not record.succeeded:
                record = replace(broken, eps=eps, queries=record.queries)
            broken = record if record.succeeded and self.shortcuts else None
            result.records.append(record)
        return result

    def on_a_random_model(self, stages: Stages) -> Searches:
        """Run every search to its end at each radius, and keep the best example by other draws."""
        runner, task, sample, outcomes = self.runner, self.task, self.sample, {}
        for eps in task.epsilons:
            tried = []
            for name, attack in stages.items() if eps and needs_attack(sample, False) else ():
                for attempt in range(attack.attempts(runner.outputs)):
                    row = Row(sample, self.clean, eps, name, attempt)
                    outcome = yield Search(attack, runner.plain, stop_early=False), row
                    tried.append(outcome._replace(attack=name))
            if not tried:
                batch = task.batch([sample], self.clean, eps)
                (as_it_is,) = judge(runner.exact, batch, self.clean, LINF, sample.criterion)
                tried = [Outcome(as_it_is)]
            best = strongest(outcome.evaluation for outcome in tried)
            outcomes[eps] = _with_totals(next(o for o in tried if o.evaluation is best), tried)
        result = image_result(runner, task, sample, outcomes, self.clean)
        result.records = [replace(r, effort=task.about.effort) for r in result.records]
        return result

    def minimize(self, attack: MinimizationAttack[Any]) -> Searches:
        """Search once for the least distance."""
        runner, task, sample = self.runner, self.task, self.sample
        if not needs_attack(sample, shortcuts=True):
            outcome = unattacked(sample)
            if sample.clean_prediction == sample.label == sample.target is not None:
                outcome = Outcome(outcome.evaluation._replace(distance=math.inf))
            return image_result(runner, task, sample, {math.inf: outcome})
        outcome = yield from self.search(attack, Row(sample, self.clean), False)
        return image_result(runner, task, sample, {math.inf: outcome}, self.clean)

    def _cascade(
        self, stages: Stages, eps: float, previous: Tensor
    ) -> Generator[Request, Outcome, Outcome]:
        """Run each stage and each of its attempts in turn, up to the first success."""
        tried: list[Outcome] = []
        for name, attack in stages.items():
            for attempt in range(attack.attempts(self.runner.outputs)):
                largest = eps == self.task.about.radii[-1]
                row = Row(self.sample, self.clean, eps, name, attempt, previous, largest)
                tried.append((yield from self.search(attack, row, self.shortcuts)))
                if tried[-1].evaluation.fooled:
                    return _with_totals(tried[-1]._replace(attack=name), tried)
        # An image that a search couldn't finish hasn't withstood that search.
        unjudged = (o for o in tried if o.evaluation.status in UNJUDGED)
        return _with_totals(next(unjudged, tried[-1]), tried)

    def search(
        self, attack: IterativeAttack[Any], row: Row, stop_early: bool
    ) -> Generator[Request, Outcome, Outcome]:
        """Run one search, and again on the model itself if the optimised copy may have failed."""
        runner = self.runner
        model = runner.search_model(self.task.search_precision, attack, row.eps, self.shortcuts)
        first = yield Search(attack, model, stop_early), row
        erred = first.rejected or first.evaluation is FAILED
        if first.evaluation.fooled or not runner.should_retry_in_fp32(
            model, erred, first.zero_gradient
        ):
            return first
        second = yield Search(attack, runner.plain, stop_early), row
        # A query count is what an attacker would have asked of the model, not of its copy.
        queries = second.queries + first.queries * (not attack.counted())
        return second._replace(queries=queries, gradients=first.gradients + second.gradients)


def _with_totals(deciding: Outcome, tried: list[Outcome]) -> Outcome:
    if len(tried) == 1:
        return deciding
    return deciding._replace(
        queries=sum(outcome.queries for outcome in tried),
        probes=sum(outcome.probes for outcome in tried),
        zero_gradient=any(outcome.zero_gradient for outcome in tried),
    )
