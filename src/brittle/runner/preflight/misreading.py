"""Finds out whether another reading of the pixels or labels is clearly more accurate.

A reading gains the images that only it gets right, and loses those that only the present one does.
It is clearly more accurate if a one-sided sign test (McNemar's exact test) says so.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

from scipy.stats import binom

from brittle.analysis.statistics import wilson
from brittle.core.errors import BrittleError
from brittle.core.records import Record
from brittle.data.source import Item
from brittle.data.stream import survey
from brittle.models.classifier import Classifier
from brittle.runner.preflight import readings
from brittle.runner.preflight.readings import TRIAL_IMAGES, Inputs, Reading
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel

LEVEL = 0.01  # for each kind of reading, and divided among its readings (Bonferroni)
STEP = 8  # images between two looks at whether a reading can still win


class Better(NamedTuple):
    reading: Reading
    right: int  # under the present reading
    gain: int
    images: int


def misreading(
    loaded: LoadedModel, context: RunContext, clean: Measurement, records: Sequence[Record]
) -> str:
    """Describe the reading that is clearly more accurate, if any is. `records` are clean ones."""
    predicted = {record.image: record.prediction for record in records}
    answers = {item: predicted[item.id] for item in context.items if item.id in predicted}
    trial, found = _Trial(loaded, context, clean, answers), context.reader.surveyed
    if context.store.manifest():  # the command has surveyed only the images that it adds
        found = survey(context.reader.source, context.items[:TRIAL_IMAGES])
    pixels = [*readings.normalisations(loaded, context), *readings.sizes(loaded, context, found)]
    pixels += readings.crops(loaded, context, found)
    kinds = (list(readings.orders(loaded, context)), pixels, [*readings.decodings(context, found)])
    levels = [(reading, LEVEL / len(kind)) for kind in kinds for reading in kind]
    # The answers choose these pairs, and no class is in two of them.
    pairs = len({item.label for item in answers}) // 2
    levels += [(swap, LEVEL / pairs) for swap in readings.swaps(loaded, context, answers)]

    better = filter(None, (trial.compare(reading, level) for reading, level in levels))
    return _in_words(*sorted(better, key=lambda each: -each.gain / each.images))


def _in_words(best: Better | None = None, second: Better | None = None, *_: Better) -> str:
    if best is None:
        return ""
    reading, right, gain, images = best
    text = (
        f"It gets {right} of {images} clean images right ({right / images:.0%}), but "
        f"{right + gain} ({(right + gain) / images:.0%}) with {reading.what}. If it was trained "
        f"that way, {reading.choose}. To go on as it is, {reading.keep}."
    )
    if second:
        share = (second.right + second.gain) / second.images
        text += f" The next best reading gives {share:.0%}: {second.reading.what}."
    return text


def is_clear(gains: int, losses: int, level: float) -> bool:
    return bool(binom.sf(gains - 1, gains + losses, 0.5) <= level)


@dataclass
class _Tally:
    """Counts the images whose verdict a reading changes, among those that share a verdict."""

    waiting: list[Item]
    tried: int = 0
    changed: int = 0

    def bounds(self) -> tuple[float, float]:
        """The fewest and the most that are likely to have changed once all are tried."""
        low, high = wilson(self.changed, self.tried) if self.tried else (0, 1)
        return self.changed + low * len(self.waiting), self.changed + high * len(self.waiting)


@dataclass
class _Trial:
    loaded: LoadedModel
    context: RunContext
    clean: Measurement
    answers: dict[Item, int | None]  # under the present reading

    def compare(self, reading: Reading, level: float) -> Better | None:
        outputs = self.context.models[self.loaded.module.name].labels.outputs
        first = self.context.items[:TRIAL_IMAGES]
        items = list(self.answers) if reading.outputs else reading.changes or first
        if unseen := [item for item in items if item not in self.answers]:
            self.answers |= zip(unseen, self._classify(unseen, Reading("", "", "")), strict=True)
        right = {item for item, answer in self.answers.items() if answer == outputs[item.label]}
        gains = _Tally([item for item in items if item not in right])
        losses = _Tally([item for item in items if item in right])

        # Giving up on a reading early can only make a stop rarer, so the test stays valid.
        while is_clear(ceil(gains.bounds()[1]), int(losses.bounds()[0]), level):
            if not (gains.waiting or losses.waiting):
                shown = {*first, *items}
                return Better(
                    reading, len(shown & right), gains.changed - losses.changed, len(shown)
                )
            is_gains_turn = gains.waiting and (gains.tried <= losses.tried or not losses.waiting)
            tally = gains if is_gains_turn else losses
            step = len(items) if reading.outputs else STEP  # another order costs no pass
            part, tally.waiting = tally.waiting[:step], tally.waiting[step:]
            try:
                found = self._classify(part, reading)
            except BrittleError:  # the model doesn't take such input
                return None
            tally.tried += len(part)
            for item, answer in zip(part, found, strict=True):
                is_right = answer == (reading.outputs or outputs)[item.label]
                tally.changed += is_right != (item in right)
        return None

    def _classify(self, items: Sequence[Item], reading: Reading) -> list[int | None]:
        """Answer as the clean study does, so that a random model gets the same draws."""
        if reading.outputs:
            return [self.answers[item] for item in items]
        model, reader = self.loaded.module, self.context.reader
        read = replace(reader, space=reading.space or reader.space)
        task = self.clean.load(self.context, self.clean.task(model.name, items, read=read))
        with _taking(model, reading.inputs):
            results = [result for batch in task.run(self.loaded, task) for result in batch]
        return [result.records[0].prediction for result in results]


@contextmanager
def _taking(model: Classifier, inputs: Inputs | None) -> Iterator[None]:
    before = model.mean, model.std, model.checkpoint.bgr
    if inputs:
        model.mean, model.std = (model.mean.new_tensor(x).view(1, -1, 1, 1) for x in inputs[:2])
        model.checkpoint.bgr = inputs.bgr
    try:
        yield
    finally:
        model.mean, model.std, model.checkpoint.bgr = before
