"""A task: work that needs only one model and some images, so that any process can run it."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brittle.attacks.base import Batch, Unchanged
from brittle.attacks.search import Search
from brittle.core.records import Description, SearchPrecision
from brittle.core.seeding import image_seed
from brittle.core.tensors import chunks
from brittle.data.source import Item
from brittle.engine.model import Model
from brittle.engine.pool import RunOptions
from brittle.engine.rows import Image, batch_of
from brittle.models.classifier import Classifier
from brittle.threats.criteria import MISCLASSIFICATION, TARGETED, Criterion

LoadedModel = Model[Classifier]
Read = Callable[[Sequence[Item]], list[Tensor]]  # gives these images' pixels
Run = Callable[[LoadedModel, "Task"], Iterator[Any]]
UNCHANGED = Unchanged()


class Phase(IntEnum):
    """Execution order. A task depends only on tasks of earlier phases."""

    CLEAN = 0
    PRECISION = 1
    ATTACK = 2
    REFINE = 3  # starts from the examples that other attacks found on the same model
    PROVE = 4  # takes the images that those attacks left standing
    TRANSFER = 5  # evaluates perturbations that were made on any model
    SHARED = 6  # neighbouring tasks share their inputs, so they keep their order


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
    clean_confidence: float | None = None
    target: int | None = None

    @property
    def criterion(self) -> Criterion:
        return MISCLASSIFICATION if self.target is None else TARGETED

    @property
    def aim(self) -> int:
        """The class that its criterion is about."""
        return (self.label or 0) if self.target is None else self.target


@dataclass(frozen=True)
class Task:
    model: str
    description: Description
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
    pictured: Collection[str] = ()  # the images whose adversarial examples get a picture
    keep_starts: bool = False  # another study goes on from where its searches end
    read: Read = field(default=lambda _: [])  # given by the process that runs it

    def image(self, sample: Sample) -> Image:
        """The sample as the engine takes it."""
        item, seed = sample.item, image_seed((self.seed,), sample.item.id)
        return Image(item.id, seed, sample.aim, lambda: self.read([item])[0])

    def batch(
        self, samples: Sequence[Sample], clean: Tensor, eps: float = math.inf, attempt: int = 0
    ) -> Batch:
        """The samples as the judge or an oracle takes them, each with a seed of its own."""
        searches = [Search(UNCHANGED, eps, attempt=attempt)] * len(samples)
        return batch_of(
            clean, list(map(self.image, samples)), searches, self.seed, self.description.key
        )

    def batches(self, model: LoadedModel) -> Iterator[tuple[Sequence[Sample], Tensor]]:
        """The samples and their clean pixels, a batch at a time."""
        for samples in chunks(self.samples, model.batch_size):
            yield samples, pixels_of(self.read, [sample.item for sample in samples], model)

    def options(self, model: LoadedModel, tuned: bool) -> RunOptions:
        """How the engine runs this task's searches. `tuned` lets them use a copy of the model."""
        return RunOptions(
            self.seed,
            self.description.key,
            precision=self.search_precision if tuned else None,
            in_8_bits=self.export == "png",
            # A black box must never be asked more than it need be, and a user's attack may not
            # bear steps past its end.
            may_overshoot=not (self.description.counted or self.description.is_own),
            starting_points=lambda: (pixels_of(self.read, [i], model) for i in self.starting_items),
        )


def pixels_of(read: Read, items: Sequence[Item], model: LoadedModel) -> Tensor:
    return torch.stack(read(items)).to(model.device)
