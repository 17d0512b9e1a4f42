"""A measurement: one study with its settings. It makes its own tasks, and saves their results."""

import math
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor

from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.core.records import Description, Record, SearchPrecision
from brittle.data.source import Item
from brittle.data.stream import PixelReader
from brittle.store.examples import offer_example
from brittle.store.manifest import MeasurementEntry
from brittle.store.pictures import ATTACKED
from brittle.studies.context import RunContext
from brittle.studies.perturbed import Distortion, Perturb, condition_seeds, distort, evaluate
from brittle.studies.targets import aimed, check_target
from brittle.studies.task import Cost, LoadedModel, Phase, Run, Task

SAVE_EVERY = 0.5  # seconds
SAVING_SHARE = 0.1  # of the time at most, since a large shard is slow to write
SUITED = {
    "scores": "square, bandits, boundary, hopskipjump and spatial",
    "labels": "boundary, hopskipjump and spatial",
}

Shape = tuple[int, int, int]  # channels, height and width
Progress = Generator[int, None, None]  # yields often, with how many more images or steps are done


@dataclass(kw_only=True)
class Measurement:
    """By default each model runs `run` on each image that it has no record of.

    The runner calls the methods in the order that they stand here. A study overrides what it needs.
    """

    description: Description
    run: Run
    passes: float  # an estimate of one image's cost in forward passes
    needs: Access = Access.LABELS
    phase: Phase = Phase.ATTACK
    follows_eps: bool = False
    may_add_radii: bool = False  # the user gave none, and larger ones would show more
    keep_starts: bool = False  # `strong` goes on from where its searches end
    half_precision_epsilons: Sequence[float] = ()  # the radii at which it may use fp16 or bf16
    share_in_half: float = 1  # of its passes, that half precision would then speed up
    conditions: Mapping[str, Distortion] = field(default_factory=dict)  # if it has any, by name

    def reader(self, context: RunContext) -> PixelReader:
        """Where its tasks' images are read from."""
        return context.reader

    def set_shape(self, shape: Shape) -> None:
        """Settle what depends on the images' shape, which is unknown when a command is planned."""

    def validate(self, context: RunContext) -> None:
        """Refuse images or a folder that don't suit the measurement, before any model is tried."""

    def try_model(self, loaded: LoadedModel, context: RunContext) -> None:
        """Refuse a model that doesn't suit the measurement, before it is probed."""

    def check_models(self, context: RunContext) -> None:
        """Refuse models that don't suit the measurement, once they have been tried."""
        if self.description.target:
            check_target(self.description, context)
        for name, model in context.models.items():
            if model.entry.draws and self.description.kind == "distance":
                raise BrittleError(
                    f"{name} is random, so no distance is the least that fools it. In place of "
                    f"{self.description.study}, run pgd, apgd or strong at some radii."
                )

    def entry(self, context: RunContext) -> MeasurementEntry:
        """Describe the measurement for run.json."""
        counts = dict.fromkeys(self.models(context), len(context.items))
        halved = self.halved_searches() if self.half_precision_epsilons else ""
        return MeasurementEntry(**dict(self.description), images=counts, half_precision=halved)

    def halved_searches(self) -> str:
        """Name the searches that may run in half precision, for the methods."""
        is_mixed = len(self.description.attacks) > 1
        return (
            f"the APGD stages of {self.description.title}" if is_mixed else self.description.title
        )

    def make_room(self, context: RunContext) -> None:
        """Move or delete stored results that conflict with this command, once it is accepted."""

    def models(self, context: RunContext) -> list[str]:
        """The models that get records. By default a model without the access is refused."""
        is_attack = bool(self.description.attacks)  # and none runs on a smoothed model
        asked = [n for n, m in context.models.items() if not (is_attack and m.entry.smoothing)]
        able = [name for name in context.able(self.needs) if name in asked]
        if unable := [name for name in asked if name not in able]:
            name = unable[0]
            access = context.models[name].entry.access
            raise BrittleError(
                f"The study {self.description.study} needs {self.needs.name.lower()}, and {name} "
                f"gives only {access}. The attacks that can run on it are {SUITED[access]}. "
                "Choose among them with --study, or give it a 'surrogate'."
            )
        return able

    def tasks(self, context: RunContext) -> Iterator[Task]:
        """Yield a task for each group of images that a model has no records of."""
        for model in self.models(context):
            for items, epsilons in context.pending(self.description, model):
                yield self.task(model, items, epsilons=epsilons)

    def task(self, model: str, items: Sequence[Item], **changes: Any) -> Task:
        cost = Cost(f"{self.description.title} on {model}", len(items), self.passes)
        usual = Task(
            model, self.description, self.run, items, cost, self.phase, self.description.radii
        )
        return replace(usual, **changes)

    def load(self, context: RunContext, task: Task) -> Task:
        """Give the task its inputs, once the earlier phases have made them."""
        settings, chosen = context.settings, context.models[task.model].entry.search_precision
        task = replace(
            task,
            samples=context.samples(task.model, task.items),
            seed=settings.seed,
            search_precision=SearchPrecision() if settings.protocol == "paper" else chosen,
            export=settings.export,
            keep_examples=context.keeps_pictures,
            pictured={item.id for item in context.items[:ATTACKED]},
            keep_starts=self.keep_starts,
        )
        return aimed(task, self.description.target, context) if self.description.target else task

    def save(self, context: RunContext, task: Task, outputs: Iterable[Any]) -> Progress:
        """Store what the task yields as it comes. By default that is lists of `ImageResult`."""
        # With no folder, nothing outlives an interrupt, so the records can wait for the task's end.
        store, due = context.store, 0.0 if context.settings.out else math.inf
        shard_of = {item.id: context.shard(item) for item in task.items}
        unsaved: list[Record] = []

        def flush() -> None:
            records = sorted(unsaved, key=lambda record: shard_of[record.image])
            unsaved.clear()  # first, so that an interrupt can't have them written twice
            for shard, its in groupby(records, lambda record: shard_of[record.image]):
                store.append(task.model, self.description.key, shard, list(its), task.source)

        try:
            for results in outputs:
                for result in results:
                    for name, content in result.files.items():
                        store.files.write(name, content)
                    if result.example:
                        offer_example(store, result.example)
                    unsaved += result.records
                if unsaved and (now := time.monotonic()) >= due:
                    flush()
                    due = now + max(SAVE_EVERY, (time.monotonic() - now) / SAVING_SHARE)
                yield len(results)
        finally:
            flush()

    def pixels(self, context: RunContext, item: Item, condition: str) -> Tensor:
        """An image as the models saw it under one of the conditions."""
        seeds = condition_seeds(context.settings.seed, self.description.key, condition, [item])
        return self.conditions[condition]([item], context.reader.one(item)[None], seeds)[0]

    def total_passes(self, images: int, models: int) -> float:
        """An estimate of one model's whole cost, for a dry run."""
        return images * self.passes


def under_conditions(description: Description, conditions: Mapping[str, Distortion]) -> Measurement:
    """The measurement that classifies each image under each condition."""
    run = partial(evaluate, partial(distort, conditions))
    return Measurement(
        description=description, run=run, passes=len(conditions), conditions=conditions
    )


@dataclass(kw_only=True)
class ShapedConditions(Measurement):
    """Like `under_conditions`, for conditions that `set_shape` makes and hands to `use`."""

    run: Run = field(init=False)

    def use(self, conditions: Mapping[str, Distortion]) -> None:
        ready = under_conditions(self.description, conditions)
        self.run, self.passes, self.conditions = ready.run, ready.passes, conditions


@dataclass(kw_only=True)
class CrossModel(Measurement):
    """Makes perturbations on each model that has gradients, and evaluates them on every model."""

    apply: Perturb  # adds `task.inputs` to clean images

    def models(self, context: RunContext) -> list[str]:
        return list(context.models) if context.able(self.needs) else super().models(context)

    def evaluations(
        self, context: RunContext, source: str, skip: int = 0, held: int = 0
    ) -> list[Task]:
        """The tasks that show one source's perturbations to each model that hasn't met them."""
        tasks, run = [], partial(evaluate, self.apply)
        for model in context.models:
            for items, epsilons in context.pending(self.description, model, source, skip, held):
                cost = Cost(f"{self.description.title} on {model}", len(items), len(epsilons))
                task = Task(
                    model, self.description, run, items, cost, Phase.TRANSFER, epsilons, source
                )
                tasks.append(task)
        return tasks
