"""Runs an adaptive cascade, which chooses each image's next search from that image's history."""

import json
from collections.abc import Generator, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from brittle.attacks.base import AdaptiveCascade, History, Stage
from brittle.core.records import ImageResult, Record
from brittle.engine.judge import FAILED
from brittle.engine.model_runner import ModelRunner
from brittle.engine.oracle import Outcome
from brittle.engine.outcomes import (
    image_result,
    keep_fragile_examples,
    needs_attack,
    to_record,
    unattacked,
)
from brittle.engine.scheduler import Request, Searches, run_together
from brittle.engine.search import ImageSearch, run_sweep
from brittle.engine.task import Row, Task


@dataclass
class Earlier:
    """What the run folder holds of one image. `task.inputs` has one for each."""

    file: str  # for its histories
    histories: dict[float, History] = field(default_factory=dict)  # at the radii that it withstood
    records: dict[float | None, Record] = field(default_factory=dict)  # this study's, by radius
    examples: list[Record] = field(default_factory=list)  # the successes of this and other studies


@keep_fragile_examples
def run_adaptive(
    attack: AdaptiveCascade, runner: ModelRunner, task: Task
) -> Iterator[list[ImageResult]]:
    if runner.exact.draws:
        return run_sweep(attack, True, runner, task)
    searches = (ImageSearch(runner, task, sample, shortcuts=True) for sample in task.samples)
    return run_together(runner, task, (_descend(attack, search) for search in searches))


def _descend(attack: AdaptiveCascade, search: ImageSearch) -> Searches:
    """Go down the radii until the image withstands one, which settles all the smaller ones."""
    runner, task, sample = search.runner, search.task, search.sample
    earlier: Earlier = task.inputs[sample.item.id]
    result, histories = ImageResult(), dict(earlier.histories)
    settled = not needs_attack(sample, shortcuts=True)
    for eps in reversed(task.about.radii):
        record = earlier.records.get(eps)
        alike = (each for each in earlier.examples if each.target == sample.target)
        example = next((each for each in alike if (each.eps or 0) <= eps), None)
        if example and not (record and record.attack):
            record = _carried(example, eps)
        elif eps and not (example or settled):
            history = deepcopy(histories.get(eps, History()))  # the task may be run again
            outcome = yield from _rounds(attack, search, eps, history)
            found = image_result(runner, task, sample, {eps: outcome}, search.clean)
            result.files |= found.files
            result.example = found.example or result.example
            record = replace(
                found.records[0], round_passes=history.passes, round_efforts=history.efforts
            )
            settled = bool(record.correct)
            # One that ended in an example stays as it was, in case its record is never written.
            if not outcome.evaluation.fooled:
                histories[eps] = history
        record = record or to_record(task, sample, eps, unattacked(sample))
        result.records.insert(0, replace(record, study=task.about.study, effort=task.about.effort))
    for index in range(1, len(result.records)):
        below, record = result.records[index - 1 : index + 1]
        if below.attack and not record.attack:  # a NaN stopped the search at the larger radius
            result.records[index] = replace(_carried(below, record.eps), queries=record.queries)
    if histories != earlier.histories:
        stored = {eps: asdict(history) for eps, history in histories.items()}
        result.files[earlier.file] = json.dumps(stored).encode()
    return result


def _carried(example: Record, eps: float | None) -> Record:
    return replace(example, eps=eps, queries=0, round_passes=None, round_efforts=None)


def _rounds(
    attack: AdaptiveCascade, search: ImageSearch, eps: float, history: History
) -> Generator[Request, Outcome, Outcome]:
    """Run the rounds that the effort allows at one radius, up to the first example."""
    passes, outcome = max(history.passes, default=0), unattacked(search.sample)
    while attack.goes_on(history):
        stages, state, attempt = attack.next_round(history), None, 0
        name = f"round {len(history.efforts)}"
        while stage := _send(stages, state):
            row = Row(
                search.sample, search.clean, eps, name, attempt, stage.start, target=stage.target
            )
            tried = yield from search.search(stage.attack, row, stop_early=True)
            passes += tried.queries + tried.gradients
            history.zero_gradient |= tried.zero_gradient
            history.failed |= tried.evaluation is FAILED
            if tried.evaluation.fooled:
                return Outcome(
                    tried.evaluation, stage.name, passes, zero_gradient=history.zero_gradient
                )
            state, attempt = tried.state, attempt + 1
        history.passes.append(passes)
    evaluation = FAILED if history.failed else outcome.evaluation
    return Outcome(evaluation, queries=passes, zero_gradient=history.zero_gradient)


def _send(stages: Generator[Stage, Any, None], state: Any) -> Stage | None:
    try:
        return stages.send(state)
    except StopIteration:
        return None
