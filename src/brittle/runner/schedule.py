"""Collects the tasks that are left, puts them in order, and keeps track of them as they run."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from brittle.runner.precision import precision_trial
from brittle.runner.progress import Display
from brittle.store.manifest import Manifest
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import Phase, Task

logger = logging.getLogger(__name__)


class OutOfTime(Exception):
    """The schedule's deadline has passed. What was finished is saved."""


class Scheduled(NamedTuple):
    measurement: Measurement
    task: Task


@dataclass
class Schedule:
    """What both executors share: the work that is left, its progress, and run.json."""

    context: RunContext
    measurements: Sequence[Measurement]
    manifest: Manifest
    display: Display
    deadline: float = inf  # on the monotonic clock

    def __post_init__(self) -> None:
        self.saved = self.manifest.model_copy(deep=True)

    def remaining(self) -> list[Scheduled]:
        """List the tasks that are left: by model, then those that need other models' results."""
        context = self.context
        work = [Scheduled(m, task) for m in self.measurements for task in m.tasks(context)]
        for model in context.models:
            own = [(m, t) for m, t in work if t.model == model and t.phase < Phase.TRANSFER]
            if trial := precision_trial(context, self.measurements, model, own):
                work.append(Scheduled(*trial))
        position = {model: index for index, model in enumerate(context.models)}

        def order(task: Task) -> tuple[int, ...]:
            if task.phase < Phase.TRANSFER:
                return 0, position[task.model], task.phase
            # Backwards, since the last model is still loaded.
            return task.phase, -position[task.model] if task.phase is Phase.TRANSFER else 0

        work.sort(key=lambda scheduled: order(scheduled.task))
        logger.info("%d tasks are left to run", len(work))
        self.display.expect((task.cost, self._seconds_each(task)) for _, task in work)
        return work

    def seconds_left(self) -> float:
        """The time to the deadline. Once that has passed, this ends the work."""
        if (left := self.deadline - monotonic()) <= 0:
            raise OutOfTime
        return left

    def load(self, measurement: Measurement, task: Task) -> Task:
        self.seconds_left()
        self.display.advance(task.cost.title, 0, 0)
        return measurement.load(self.context, task)

    def save(self, measurement: Measurement, task: Task, outputs: Iterable[Any]) -> None:
        with closing(measurement.save(self.context, task, outputs)) as progress:
            for finished in progress:
                self.display.advance(task.cost.title, finished, self._seconds_each(task))
                self.seconds_left()

    def note(self, model: str, search: str, batch_size: int) -> None:
        """Keep run.json up to date with how the work is being done."""
        entry = self.manifest.models[model]
        entry.search, entry.batch_size = search or entry.search, batch_size
        if self.manifest != self.saved:
            self.context.store.save_manifest(self.manifest)
            self.saved = self.manifest.model_copy(deep=True)

    def _seconds_each(self, task: Task) -> float:
        return self.context.models[task.model].seconds_a_pass * task.cost.passes
