"""Work that models share: what is made once, and then shown to each of them in turn."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from brittle.data.source import Item
from brittle.engine.altered import Made, distorted, run_altered
from brittle.engine.bench import Bench
from brittle.engine.crafting import craft, transferred
from brittle.engine.rows import chunks
from brittle.plan import Distort, Transfer, Unit
from brittle.records import ImageResult
from brittle.run.pieces import Piece, Progress, Work
from brittle.store.perturbations import crafted_file, load_crafted, save_crafted

HELD_BYTES = 2**29  # of corrupted images, while the models take turns


def crafting(work: Work, job: Transfer, source: str) -> Iterator[Piece]:
    """Only the examples that are wanted by some model, and not yet in the folder."""
    wanted: dict[int, dict[Item, None]] = {}
    for target in work.run.models:
        for shard, items in work.left(target, source):
            wanted.setdefault(shard, {}).update(dict.fromkeys(items))

    def do(shard: int, items: Sequence[Item], bench: Bench) -> Progress:
        for batch in craft(bench, work.unit(source, shard, items), job):
            for image, crafted in batch.items():
                save_crafted(work.store, source, image, crafted)
            yield len(batch)

    for shard, its in wanted.items():
        if items := [i for i in its if not work.store.files.has(crafted_file(source, i.id))]:
            title = f"Making transfer examples on {source}"
            yield Piece(
                source, title, len(items), work.measurement.passes, partial(do, shard, items)
            )


def transferring(work: Work, job: Transfer, target: str) -> Iterator[Piece]:
    def results(source: str, bench: Bench, unit: Unit) -> Iterator[list[ImageResult]]:
        load = partial(load_crafted, work.store, source)
        return run_altered(bench, unit, transferred(unit, job, source, load))

    for source in work.run.able(work.measurement):
        for shard, items in work.left(target, source):
            yield work.recording(
                target, shard, items, partial(results, source), source, len(job.radii)
            )


def corrupting(work: Work, job: Distort) -> Iterator[Piece]:
    """A round of images at a time goes past every model, so that memory stays flat."""
    models, made = list(work.run.models), Made()
    left = {model: dict(work.left(model)) for model in models}
    in_a_round = max(
        1, HELD_BYTES // (len(job.conditions) * math.prod(work.run.reader.space.shape))
    )

    def results(first: bool, bench: Bench, unit: Unit) -> Iterator[list[ImageResult]]:
        if first:
            made.clear()
        return run_altered(bench, unit, distorted(unit, job, made if len(models) > 1 else None))

    for shard in sorted({shard for shards in left.values() for shard in shards}):
        lacking = {model: dict.fromkeys(left[model].get(shard, ())) for model in models}
        for images in chunks(list({i: None for its in lacking.values() for i in its}), in_a_round):
            models.reverse()  # the last model of a round is still loaded for the next
            turns = [
                (model, [item for item in images if item in lacking[model]]) for model in models
            ]
            for index, (model, items) in enumerate(turn for turn in turns if turn[1]):
                yield work.recording(model, shard, items, partial(results, index == 0))
