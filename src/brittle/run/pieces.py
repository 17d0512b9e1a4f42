"""A command's remaining work, as pieces that each need one model in memory."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from brittle.data.source import Item
from brittle.engine.bench import Bench
from brittle.engine.rows import chunks
from brittle.plan import Case, Measurement, Unit
from brittle.records import ImageResult, Record
from brittle.run.prepare import Prepared
from brittle.store.run import SHARD, RunStore

EXAMPLE_IMAGES = 8  # the run's first images keep their pixels, for the report
SAVE_EVERY = 0.5  # seconds
SAVING_SHARE = 0.1  # of the time at most, since a large shard is slow to write

Progress = Generator[int, None, None]  # yields often, with how many more things are finished


@dataclass(frozen=True)
class Piece:
    model: str
    title: str
    count: int  # of `things`
    passes: float  # a guess at each one's cost
    do: Callable[[Bench], Progress]
    things: str = "images"


@dataclass(frozen=True)
class Work:
    """One measurement of a command, and the folder that holds what is done of it."""

    run: Prepared
    store: RunStore
    measurement: Measurement

    def left(self, model: str, source: str = "", skip: int = 0) -> Iterator[tuple[int, list[Item]]]:
        """Each shard's images that have no record yet, after the run's first `skip`."""
        for shard, items in enumerate(chunks(self.run.selection.items, SHARD)):
            done = set(
                self.store.shard(model, self.measurement.key, shard, source)["image"].to_pylist()
            )
            if left := [
                item for item in items[max(0, skip - shard * SHARD) :] if item.id not in done
            ]:
                yield shard, left

    def unit(self, model: str, shard: int, items: Sequence[Item]) -> Unit:
        """Every study but the clean one starts from the clean records."""
        run, clean = self.run, self.run.measurements[0]
        if self.measurement is clean:
            outputs = run.models[model].labels.outputs
            cases = [Case(item, outputs.get(item.label)) for item in items]
        else:
            rows = {r["image"]: r for r in self.store.shard(model, clean.key, shard).to_pylist()}
            shown = run.selection.items[:EXAMPLE_IMAGES]
            cases = [
                Case(item, rows[item.id]["label"], rows[item.id]["prediction"], item in shown)
                for item in items
            ]
        return Unit(model, self.measurement, cases, run.settings.seed, run.settings.export)

    def recording(
        self,
        model: str,
        shard: int,
        items: Sequence[Item],
        results: Callable[[Bench, Unit], Iterator[list[ImageResult]]],
        source: str = "",
        passes: float | None = None,
    ) -> Piece:
        """The piece that saves what `results` yields for these images."""

        def do(bench: Bench) -> Progress:
            return self._save(model, shard, source, results(bench, self.unit(model, shard, items)))

        title = f"{self.measurement.about.title} on {model}"
        return Piece(model, title, len(items), passes or self.measurement.passes, do)

    def _save(
        self, model: str, shard: int, source: str, stream: Iterator[list[ImageResult]]
    ) -> Progress:
        unsaved: list[Record] = []
        due = 0.0

        def save() -> None:
            records = unsaved.copy()
            unsaved.clear()  # first, so that an interrupt can't have them written twice
            if records:
                self.store.append(model, self.measurement.key, shard, records, source)

        try:
            for results in stream:
                for result in results:
                    for name, content in result.files.items():
                        self.store.files.write(name, content)
                    if result.example:
                        self.store.save_example(result.example)
                    unsaved += result.records
                if unsaved and (now := time.monotonic()) >= due:
                    save()
                    due = now + max(SAVE_EVERY, (time.monotonic() - now) / SAVING_SHARE)
                yield len(results)
        finally:
            save()
