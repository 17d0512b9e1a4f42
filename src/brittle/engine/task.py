"""A task: work that needs only one model and some images, so that any process can run it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brittle.attacks.base import Batch
from brittle.core.records import Description, SearchPrecision
from brittle.core.seeding import image_seed
from brittle.data.source import Item
from brittle.engine.model_runner import ModelRunner
from brittle.threats.criteria import MISCLASSIFICATION, TARGETED, Criterion

Run = Callable[[ModelRunner, "Task"], Iterator[Any]]


class Phase(IntEnum):
    """Execution order. A task depends only on tasks of earlier phases."""

    CLEAN = 0
    CALIBRATE = 1
    ATTACK = 2
    REFINE = 3  # starts from the examples that other attacks found on the same model
    TRANSFER = 4  # evaluates perturbations that were made on any model
    SHARED = 5  # neighbouring tasks share their inputs, so they keep their order


class Cost(NamedTuple):
    """How much work a task is, and its title in the progress display."""

    title: str
    total: int
    passes: float  # an estimate for each unit, in forward passes
    unit: str = "images"


@dataclass(frozen=True)
class Sample:
    """An image with its label and its clean prediction, both as outputs of one model."""

    item: Item
    label: int | None  # None if there are no labels and no clean prediction stands in yet
    clean_prediction: int | None = None  # None before the clean study, or if that gave NaN
    target: int | None = None

    @property
    def criterion(self) -> Criterion:
        return MISCLASSIFICATION if self.target is None else TARGETED

    @property
    def aim(self) -> int:
        """The class that its criterion is about."""
        return (self.label or 0) if self.target is None else self.target


class Row(NamedTuple):
    """One search of one image, as it waits for its place in a batch."""

    sample: Sample
    clean: Tensor
    eps: float = math.inf
    stage: str = ""
    attempt: int = 0
    previous: Tensor | None = None
    is_largest_eps: bool = True
    target: int = -1


@dataclass(frozen=True)
class Task:
    model: str
    about: Description
    run: Run
    items: Sequence[Item]
    cost: Cost
    phase: Phase = Phase.ATTACK
    epsilons: Sequence[float] = ()
    source: str = ""  # the model that its perturbations were made on
    chain: str = ""  # tasks with the same chain run one at a time, in order
    # The rest comes from the run folder and the settings, just before the task runs.
    samples: Sequence[Sample] = ()
    starting_items: Sequence[Item] = ()  # other images, which a search may start from
    inputs: Any = None  # anything else that `run` needs, such as stored perturbations
    seed: int = 0
    search_precision: SearchPrecision = field(default_factory=SearchPrecision)
    export: str | None = None
    keep_examples: bool = False

    def batch(
        self, samples: Sequence[Sample], clean: Tensor, eps: float = math.inf, attempt: int = 0
    ) -> Batch:
        """The samples as an attack takes them, each with a seed of its own."""
        return self.stacked([Row(sample, clean, eps, attempt=attempt) for sample in samples], clean)

    def stacked(self, rows: Sequence[Row], clean: Tensor | None = None) -> Batch:
        """One batch of these searches. `clean` has their images, if they are stacked already."""
        seed, key = self.seed, self.about.key
        numbers = [
            (
                row.sample.aim,
                image_seed((seed, key, row.eps, row.stage, row.attempt), row.sample.item.id),
                row.attempt,
                row.is_largest_eps,
                row.target,
                image_seed((seed,), row.sample.item.id),
            )
            for row in rows
        ]
        previous = clean = torch.cat([row.clean for row in rows]) if clean is None else clean
        if any(row.previous is not None for row in rows):
            previous = torch.cat(
                [row.clean if row.previous is None else row.previous for row in rows]
            )
        label, seeds, attempt, largest, target, own = torch.tensor(
            numbers, device=clean.device
        ).T.contiguous()
        eps = clean.new_tensor([row.eps for row in rows])
        return Batch(clean, label, eps, seeds, attempt, previous, largest.bool(), target, own)

    def batches(self, runner: ModelRunner) -> Iterator[tuple[Sequence[Sample], Tensor]]:
        """The samples and their clean pixels, a batch at a time."""
        for start in range(0, len(self.samples), runner.batch_size):
            samples = self.samples[start : start + runner.batch_size]
            yield samples, runner.pixels([sample.item for sample in samples])
