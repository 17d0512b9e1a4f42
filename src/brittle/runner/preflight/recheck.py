"""Judges a sample of a folder's results again, and refuses a model that no longer gives them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from brittle.analysis.statistics import first_column_p
from brittle.core.access import Access
from brittle.core.generators import fixed_randomness
from brittle.core.naming import file_stem
from brittle.core.records import Record
from brittle.core.seeding import keyed_seed
from brittle.data.source import Item
from brittle.data.stream import survey
from brittle.runner.preflight.black_boxes import BLENDS, blends, identify
from brittle.store.black_boxes import BlackBoxEntry, stored_black_boxes
from brittle.store.examples import stored_examples
from brittle.store.manifest import ModelEntry
from brittle.store.merging import probes_differ, refuse_model
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel, Sample, pixels_of

IMAGES, ERRORS = 64, 32  # a changed model is likeliest to differ where it was wrong
VOTED_IMAGES = 16  # each costs a smoothed model a hundred passes
CLEAR_VOTE = 0.8  # of the votes; chance doesn't give two classes such a share in turn
NUDGES = 16
NUDGE = 1 / 255  # in each pixel; it moves an answer further than another processor does
REPEATS = 7  # of a random model's judgement
TIE = 1e-6  # two of its scores that are this near differ by rounding alone
CHANCE = 1e-6  # that either test refuses an unchanged random model


class Answer(NamedTuple):
    """A stored prediction, with the pixels that it was for."""

    of: str  # in words
    pixels: Tensor
    prediction: int
    perturbation: Tensor | float = 0.0


def recheck(loaded: LoadedModel, context: RunContext, clean: Measurement) -> None:
    """Refuse the model if the folder's results under its name are another model's."""
    name, store = loaded.module.name, context.store
    info, manifest = context.models[name], store.manifest()
    before = manifest.models.get(name) if manifest else None
    if before and before.fingerprint != info.entry.fingerprint:
        refuse_model(store.name, name, "has other weights or options")
    before = None if info.starts_afresh else before  # it keeps no results
    box = (before and stored_black_boxes(store).get(name)) or BlackBoxEntry()
    if loaded.module.checkpoint.access < Access.GRADIENTS and context.settings.out:
        info.black_box = identify(loaded, context, box.blends)
        if box.weights_files and box.weights_files != info.black_box.weights_files:
            refuse_model(store.name, name, "has other weights")
    if before is None:
        return
    if _computes_otherwise(loaded, context, before):
        refuse_model(store.name, name, "has these weights but computes otherwise")
    rows = store.shard(name, clean.description.key, 0).to_pylist()
    records = [Record(**row) for row in rows if row["prediction"] is not None]
    if loaded.smoothing:
        if changed_vote := _first_other_vote(loaded, context, clean, records[:VOTED_IMAGES]):
            refuse_model(store.name, name, f"gave another answer for the image {changed_vote}")
        records = []  # the rest asks the network with no noise
    if loaded.draws:
        if records and _draws_otherwise(loaded, context, clean, records[:IMAGES]):
            refuse_model(store.name, name, "gave other answers than chance can explain")
    elif changed := _first_change(loaded, _answers(name, context, records, box)):
        refuse_model(store.name, name, f"gave another answer for {changed.of}")


def _items(context: RunContext, images: Sequence[str]) -> dict[str, Item]:
    """These images of the folder, also those beyond the command's --limit."""
    reader, wanted = context.reader, set(images)
    items = {item.id: item for item in reader.source.items if item.id in wanted}
    unread = [item for item in items.values() if item.id not in reader.digests]
    reader.digests.update(survey(reader.source, unread).digests)
    same = {e.image for e in context.store.images() if reader.digests.get(e.image) == e.digest}
    return {image: items[image] for image in images if image in same}


def _answers(
    name: str, context: RunContext, records: Sequence[Record], box: BlackBoxEntry
) -> Iterator[Answer]:
    errors = [record for record in records[IMAGES:] if not record.correct]
    predictions = {r.image: r.prediction or 0 for r in (*records[:IMAGES], *errors[:ERRORS])}
    for image, item in _items(context, list(predictions)).items():
        yield Answer(f"the image {image}", context.reader.one(item), predictions[image])
    for example in stored_examples(context.store, f"{file_stem(name)}-").values():
        pixels, record = torch.from_numpy(example.adversarial), example.record
        of = f"an adversarial example of the image {record.image}"
        yield Answer(of, pixels, record.prediction or 0, pixels - torch.from_numpy(example.clean))
    first = [entry.image for entry in context.store.images()[: BLENDS + 1]]
    if box.blends and len(items := _items(context, first)) == len(first):
        for image, pixels in blends({i: context.reader.one(item) for i, item in items.items()}):
            if image in box.blends:
                yield Answer(f"a blend of the image {image}", pixels, box.blends[image])


def _first_change(loaded: LoadedModel, answers: Iterator[Answer]) -> Answer | None:
    while batch := list(islice(answers, loaded.batch_size)):
        found = _outputs(loaded, torch.stack([answer.pixels for answer in batch])).argmax(1)
        for answer, prediction in zip(batch, found.tolist(), strict=True):
            if prediction != answer.prediction and not _is_close_call(loaded, answer):
                return answer
    return None


def _first_other_vote(
    loaded: LoadedModel, context: RunContext, clean: Measurement, records: Sequence[Record]
) -> str | None:
    """Find an image on which a smoothed model's votes, then and now, were clear and differ."""
    clear = {record.image: record for record in records if (record.confidence or 0) >= CLEAR_VOTE}
    items = _items(context, list(clear))
    samples = [Sample(item, clear[image].label) for image, item in items.items()]
    task = clean.task(loaded.module.name, [*items.values()], samples=samples, read=context.reader)
    for now in (result.records[0] for batch in task.run(loaded, task) for result in batch):
        if now.prediction != clear[now.image].prediction and (now.confidence or 0) >= CLEAR_VOTE:
            return str(now.image)
    return None


def _is_close_call(loaded: LoadedModel, answer: Answer) -> bool:
    """Whether the stored class is no further behind than small changes of the pixels move it."""
    noise = NUDGE * _signs(answer.pixels)
    longer = [answer.perturbation * share for share in (0, 1e-4, 1e-3, 1e-2, 1e-1)]
    nearby = torch.stack([answer.pixels + change for change in (*longer, *noise, *-noise)])
    outputs = _outputs(loaded, nearby.clamp(0, 1))
    behind = outputs.amax(1) - outputs[:, answer.prediction]
    return bool(behind[0] <= behind.max() - behind.min())


def _outputs(loaded: LoadedModel, pixels: Tensor) -> Tensor:
    parts = pixels.split(loaded.batch_size)
    return torch.cat([loaded.judge(part.to(loaded.device)).cpu() for part in parts])


def _signs(pixels: Tensor) -> Tensor:
    shape, generator = (NUDGES, *pixels.shape), torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator).sign()


def _computes_otherwise(loaded: LoadedModel, context: RunContext, before: ModelEntry) -> bool:
    """Compare the probes, which hold the scores and the gradient behind two answers."""
    now = context.models[loaded.module.name].entry
    has_same_draws = before.probe and now.probe and before.timed_on == now.timed_on
    if (now.draws and not has_same_draws) or not probes_differ(before.probe, now.probe):
        return False
    pixels = torch.cat([pixels_of(context.reader, context.items[:1], loaded), loaded.probe[:1]])
    return probes_differ(before.probe, now.probe, _rounding(loaded, pixels.cpu()))


def _rounding(loaded: LoadedModel, pixels: Tensor) -> float:
    """How far rounding can move the outputs, which in half precision or 8 bits is far.

    A second difference takes out a nudge's own effect, and leaves the rounding. The least nudge
    that shows any is used, since a larger one also crosses the steps of a defence that coarsens
    its pixels, and no processor does that.
    """

    def outputs(nudge: Tensor | float) -> Tensor:
        with fixed_randomness(loaded.device):
            return _outputs(loaded, pixels + nudge).nan_to_num(0, 0, 0)

    pixels = 0.001 + 0.998 * pixels  # which makes room, and moves 8-bit pixels off such steps
    centre = outputs(0.0)
    for size in (1e-6, 1e-5, 1e-4, 1e-3):
        errors = (outputs(n) + outputs(-n) - 2 * centre for n in size * _signs(pixels))
        largest = max(float(error.norm(dim=1).max()) for error in errors)
        if largest > 1e-3 * centre.abs().max():
            break
    return 3 * largest


def _draws_otherwise(
    loaded: LoadedModel, context: RunContext, clean: Measurement, records: Sequence[Record]
) -> bool:
    """Test whether each image's stored score could be one more among new ones."""
    items = _items(context, [record.image for record in records])
    records = [record for record in records if record.image in items]
    samples = [Sample(items[record.image], record.label) for record in records]
    task = clean.task(
        loaded.module.name, list(items.values()), samples=samples, read=context.reader
    )

    def score(record: Record) -> float:
        # Without labels, the draws behind the accuracy also chose the class that it is of.
        accuracy = record.expected_accuracy if context.reader.source.labelled else 0
        return float(np.array([accuracy, record.selection_score], float).sum())

    def scores(seed: int) -> list[float]:
        batches = task.run(loaded, replace(task, seed=seed))
        return [score(result.records[0]) for batch in batches for result in batch]

    seed, stored = context.settings.seed, list(map(score, records))
    if np.allclose(stored, scores(seed), rtol=0, atol=TIE):
        return False  # the seed fixes its draws
    fresh = [scores(keyed_seed(seed, "recheck", repeat)) for repeat in range(REPEATS)]
    table = np.array([stored, *fresh]).T
    spread = np.abs(table - table.mean(1, keepdims=True))
    return min(first_column_p(table, TIE), first_column_p(spread, TIE)) < CHANCE
