"""Further test sets, such as another site's images. Each is classified as the clean images are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from brittle.core.errors import BrittleError
from brittle.core.records import SHIFTS, Description
from brittle.data.labels import map_like
from brittle.data.source import Item, Label
from brittle.data.stream import PixelReader
from brittle.store.manifest import MeasurementEntry
from brittle.studies.clean import classify
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, Progress
from brittle.studies.task import Phase, Sample, Task


def shift_measurement(name: str) -> Measurement:
    description = Description(
        study=SHIFTS,
        condition=name,
        kind="conditions",
        title=f"Test set {name}",
        method="Other images, whose labels were matched to the classes by name.",
        settings={"revision": 1},
    )
    run = partial(classify, name)
    return Shifted(description=description, run=run, passes=1, phase=Phase.CLEAN)


@dataclass(kw_only=True)
class Shifted(Measurement):
    outputs: dict[str, dict[Label, int]] = field(default_factory=dict)  # each model's, by label

    def reader(self, context: RunContext) -> PixelReader:
        return context.shifts[self.description.key].reader

    def _own(self, context: RunContext) -> RunContext:
        """The run with this set's images in place of its own."""
        reader, items = context.shifts[self.description.key]
        return replace(context, reader=reader, items=items)

    def match_labels(self, context: RunContext, model: str) -> None:
        source, known = self.reader(context).source, context.models[model].labels
        try:
            self.outputs[model] = map_like(source, model, known, context.reader.source)
        except BrittleError as error:
            raise BrittleError(f"In the shift {self.description.condition!r}: {error}") from None

    def entry(self, context: RunContext) -> MeasurementEntry:
        entry, source = super().entry(self._own(context)), self.reader(context).source
        stored = context.stored.get(self.description.key)
        classes = {model: sorted(set(its.values())) for model, its in self.outputs.items()}
        entry.view = {"classes": (stored.view["classes"] if stored else {}) | classes}
        entry.notes = [f"{entry.title}: {note}" for note in source.notes]
        return entry

    def tasks(self, context: RunContext) -> Iterator[Task]:
        return super().tasks(self._own(context))

    def load(self, context: RunContext, task: Task) -> Task:
        samples = [Sample(item, self.outputs[task.model][item.label]) for item in task.items]
        return replace(task, samples=samples, seed=context.settings.seed)

    def save(self, context: RunContext, task: Task, outputs: Iterable[Any]) -> Progress:
        return super().save(self._own(context), task, outputs)

    def pixels(self, context: RunContext, item: Item, condition: str) -> Tensor:
        return self.reader(context).one(item)
