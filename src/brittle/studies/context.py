"""What a study can see of a run: its settings, images, models and stored records."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

from brittle.config.settings import Settings
from brittle.core.access import Access
from brittle.core.records import Description, Record
from brittle.core.tensors import chunks
from brittle.data.labels import LabelMap
from brittle.data.source import Item
from brittle.data.stream import PixelReader
from brittle.remedies.remedy import Remedies
from brittle.store.black_boxes import BlackBoxEntry
from brittle.store.manifest import MeasurementEntry, ModelEntry
from brittle.store.run import RECORDS, SHARD, RunStore
from brittle.studies.task import Sample

TASK_IMAGES = 8192  # at most. Batches refill within a task, and drain only at its end.
HELD_BYTES = 2**29  # of pixels that are kept in memory for a task


@dataclass
class ModelInfo:
    """What the preflight checks learnt of a model."""

    entry: ModelEntry
    labels: LabelMap
    seconds_a_pass: float
    remedies: Remedies
    kept: Sequence[int] = ()  # its own numbers for the outputs that --restrict-classes leaves
    starts_afresh: bool = False  # its stored results were made with other remedies
    black_box: BlackBoxEntry | None = None  # if it is one, and the run has a folder
    first_records: list[Record] = field(default_factory=list)  # clean ones, not yet saved


class ImageSet(NamedTuple):
    reader: PixelReader
    items: list[Item]  # this command's, in the run's order


@dataclass
class RunContext:
    settings: Settings
    store: RunStore
    reader: PixelReader
    items: list[Item]  # this command's images, in the run's order
    stored: dict[str, MeasurementEntry]  # what earlier commands put in the folder
    models: dict[str, ModelInfo] = field(default_factory=dict)
    auto_eps: dict[str, list[float]] = field(default_factory=dict)  # if the command asked for that
    gone: list[str] = field(default_factory=list)  # groups' members that have lost their files
    shifts: dict[str, ImageSet] = field(default_factory=dict)  # by their measurements' keys
    keeps_pictures: bool = False
    cache: dict[Item, Any] = field(default_factory=dict)  # of the conditions that are being shown
    hardware: str = ""  # that the tasks run on
    on_gpus: bool = False
    workers: int = 1
    task_size: int = TASK_IMAGES

    def able(self, needs: Access) -> list[str]:
        """The models that give at least this access."""
        given = {name: Access[model.entry.access.upper()] for name, model in self.models.items()}
        return [name for name, access in given.items() if access >= needs]

    def shard(self, item: Item) -> int:
        return self._positions[item.id] // SHARD

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {item.id: position for position, item in enumerate(self.items)}

    def records(
        self, model: str, key: str, items: Sequence[Item], columns: Sequence[str] = RECORDS.names
    ) -> Iterator[dict[str, Any]]:
        """The stored rows of these images, in the measurement with this key."""
        wanted = {item.id for item in items}
        for shard in sorted(set(map(self.shard, items))):
            rows = self.store.shard(model, key, shard).select(columns).to_pylist()
            yield from (row for row in rows if row["image"] in wanted)

    def pending(
        self, description: Description, model: str, source: str = "", skip: int = 0, held: int = 0
    ) -> Iterator[tuple[Sequence[Item], Sequence[float]]]:
        """The images of each task that is left, and the radii at which they have no record.

        The run's first `skip` images are left out. `held` is as for `split`.
        """
        lacking: dict[tuple[float, ...], list[Item]] = {}
        for shard, items in groupby(self.items[skip:], self.shard):
            done: dict[str, set[float]] = {}
            table = self.store.shard(model, description.key, shard, source)
            for row in table.select(["image", "eps", "effort"]).to_pylist():
                if row["effort"] == description.effort_for(model):
                    done.setdefault(row["image"], set()).add(row["eps"])
            for item in items:
                if item.id not in done:
                    lacking.setdefault(description.radii, []).append(item)
                elif missing := set(description.epsilons) - done[item.id]:
                    lacking.setdefault(tuple(sorted(missing)), []).append(item)
        for epsilons, alike in lacking.items():
            yield from ((part, epsilons) for part in self.split(alike, held))

    def split(self, images: Iterable[Item], held: int = 0) -> Iterator[Sequence[Item]]:
        """Split images into tasks that fit in memory, at `held` bytes for each pixel value."""
        items = list(images)
        each = max(1, ceil(len(items) / self.workers))
        return chunks(items, min(self.task_size, each, self.capacity(held)))

    def capacity(self, held: int) -> int:
        """How many images can be held in memory at once."""
        channels, height, width = self.reader.space.shape
        return max(1, HELD_BYTES // max(1, held * channels * height * width))

    def samples(self, model: str, items: Sequence[Item]) -> list[Sample]:
        """The images with the labels and predictions of the model's clean records."""
        rows = self.records(model, "clean", items, ["image", "label", "prediction", "confidence"])
        clean = {image: answer for image, *answer in map(dict.values, rows)}
        return [Sample(item, *clean[item.id]) for item in items]
