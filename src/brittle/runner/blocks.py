"""Grows a run a block of images at a time, for `--time` and `--until-decided`.

After each block, the folder is as a command with that `--limit` would have left it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import torch

from brittle.analysis.looks import FIRST_LOOK
from brittle.core.records import Record
from brittle.runner.cache import ModelCache
from brittle.runner.effort import until_converged
from brittle.runner.estimate import counted_seconds
from brittle.runner.larger_radii import until_a_model_falls
from brittle.runner.preflight.images import Selection
from brittle.runner.preflight.more_images import check_more_images
from brittle.runner.preflight.prepare import register
from brittle.runner.progress import Display
from brittle.runner.schedule import OutOfTime, Schedule
from brittle.store.manifest import Manifest
from brittle.studies.context import ImageSet, RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.universal import UniversalMeasurement


def fitted(measurements: Sequence[Measurement]) -> list[UniversalMeasurement]:
    """The measurements that are fitted on the run's images, so that more images start them anew."""
    return [m for m in measurements if isinstance(m, UniversalMeasurement) and not m.saved]


def fewest_images(measurements: Sequence[Measurement]) -> int:
    held_out = (m.attack for m in fitted(measurements) if m.attack.held_out)
    return max(((attack.fit_images or 1) + 1 for attack in held_out), default=1)


@dataclass
class Blocks:
    """A count of images is as for `--limit`, so it holds for each shifted test set too."""

    checked: RunContext  # with every image that has been checked, which may be more than have run
    measurements: list[Measurement]
    selection: Selection
    limit: int | None  # the command's own
    cache: ModelCache
    device: torch.device
    display: Display
    execute: Callable[[Schedule], None]
    done: int = 0  # the images that every model has finished in every study
    converged: int = 0  # the last count at which the efforts and radii were settled
    classified: dict[str, list[Record]] = field(default_factory=dict)  # by the checks, and unsaved
    is_registered: bool = False

    def __post_init__(self) -> None:
        self.display.scope = "this block"
        self._keep_clean_records()

    @property
    def total(self) -> int:
        most = max(map(self.available, ["clean", *self.checked.shifts]))
        return min(most, self.limit or most)

    def available(self, key: str) -> int:
        """How many images there are for the measurement with this key."""
        return len(_images_of(self.checked, key).reader.source.items)

    def first(self, count: int) -> RunContext:
        shifts = {
            k: its._replace(items=its.items[:count]) for k, its in self.checked.shifts.items()
        }
        return replace(self.checked, items=self.checked.items[:count], shifts=shifts)

    def take_stock(self) -> None:
        """Find how far earlier commands got, and withdraw what they asked for and didn't finish."""
        manifest = self._register(1, self._growing)
        unfinished = self._first_unfinished(self.checked)
        for (key, model), position in unfinished.items():
            asked = manifest.measurements[key].images
            asked[model] = min(asked[model], max(1, position))
        self._save(manifest)
        self.done = min(unfinished.values(), default=min(self.total, self._checked_count))

    def run(self, count: int, deadline: float = inf) -> None:
        """Bring the run to so many images, or to as many as are finished at the deadline."""
        self._check(count)
        before = {key: dict(entry.images) for key, entry in self.checked.stored.items()}
        manifest = self._register(count, self._growing)
        try:
            self._run(Schedule(self.first(count), self._growing, manifest, self.display, deadline))
            self.done = self.converged = count
        except OutOfTime:
            self.done = min(self._first_unfinished(self.first(count)).values(), default=count)
            self._withdraw(manifest, before)
            raise

    def finish(self) -> Manifest:
        """Make the folder whole at the images that are done, with what is fitted on them all."""
        if self.converged != self.done:
            self.run(self.done)
        context, stored = self.first(self.done), self.checked.stored
        due = [
            m
            for m in fitted(self.measurements)
            if m.description.key not in stored
            or max(stored[m.description.key].images.values()) <= len(context.items)
        ]
        for measurement in due:
            measurement.validate(context)
        manifest = self._register(self.done, [*self._growing, *due])
        if due:
            self.execute(Schedule(self.first(self.done), due, manifest, self.display))
        return manifest

    def seconds_to_finish(self, count: int) -> float:
        """About how long `finish` would take at so many images."""
        speeds = {name: model.seconds_a_pass for name, model in self.checked.models.items()}
        seconds = 0.0
        for measurement in fitted(self.measurements):
            seconds += counted_seconds(measurement, count, speeds)
            stored = self.checked.stored.get(measurement.description.key)
            if stored and stored.fitted_on == measurement.attack.fit_images:  # its fit stays
                seconds -= counted_seconds(measurement, max(stored.images.values()), speeds)
        return max(0, seconds)

    @property
    def _growing(self) -> list[Measurement]:
        apart = {measurement.description.key for measurement in fitted(self.measurements)}
        return [m for m in self.measurements if m.description.key not in apart]

    @property
    def _checked_count(self) -> int:
        return self.checked.settings.limit or self.total

    def _check(self, count: int) -> None:
        if count > self._checked_count:
            self.display.status("Checking more images")
            self.checked, self.selection = check_more_images(
                self.checked, self._growing, count, self.limit, self.cache, self.device
            )
            self._keep_clean_records()

    def _keep_clean_records(self) -> None:
        for name, model in self.checked.models.items():
            if model.first_records:
                self.classified[name], model.first_records = model.first_records, []

    def _register(self, count: int, measurements: list[Measurement]) -> Manifest:
        context, store, selection = self.first(count), self.checked.store, self.selection
        images = {item.id for item in context.items}
        for name, records in self.classified.items():
            context.models[name].first_records = [r for r in records if r.image in images]
            self.classified[name] = [r for r in records if r.image not in images]
        entries = selection.entries[: max(count, len(store.images()))]
        shifts = {key: its[:count] for key, its in selection.shifts.items()}
        selection = replace(selection, items=context.items, entries=entries, shifts=shifts)
        manifest = register(context, measurements, selection)
        if self.is_registered:
            manifest.invocations.pop()  # it is still the same command
        self._save(manifest)
        self.is_registered, self.checked.gone = True, []
        for model in context.models.values():
            model.first_records, model.starts_afresh = [], False
        return manifest

    def _save(self, manifest: Manifest) -> None:
        self.checked.store.save_manifest(manifest)
        self.checked.stored = manifest.measurements

    def _run(self, schedule: Schedule) -> None:
        # A handful of images that all hold is no reason to add a radius for good.
        has_enough = len(schedule.context.items) >= min(FIRST_LOOK, self.total, self.available(""))
        for each in (until_a_model_falls if has_enough else until_converged)(schedule):
            planned = {m.description.key: m for m in each.measurements}  # anew, for a new radius
            self.measurements = [planned.get(m.description.key, m) for m in self.measurements]
            self.execute(each)
            # A higher effort or a new radius reopens every image, so it can't be left half done.
            schedule.deadline = inf

    def _first_unfinished(self, context: RunContext) -> dict[tuple[str, str], int]:
        """For each measurement and model that has work left, the position of its first image."""
        found: dict[tuple[str, str], int] = {}
        for measurement in self._growing:
            key = measurement.description.key
            position = {item: index for index, item in enumerate(_images_of(context, key).items)}
            for task in measurement.tasks(context):
                first = min(position[item] for item in task.items)
                found[key, task.model] = min(first, found.get((key, task.model), first))
        return found

    def _withdraw(self, manifest: Manifest, before: Mapping[str, Mapping[str, int]]) -> None:
        """Ask only for the images that are done. Any records of the others wait for a resume."""
        for key, entry in manifest.measurements.items():
            for model, count in entry.images.items():
                entry.images[model] = max(min(count, self.done), before.get(key, {}).get(model, 0))
        self._save(manifest)


def _images_of(context: RunContext, key: str) -> ImageSet:
    return context.shifts.get(key) or ImageSet(context.reader, context.items)
