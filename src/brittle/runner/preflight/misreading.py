"""Finds out whether another reading of the pixels or labels is clearly more accurate.

A reading gains the images that only it gets right, and loses those that only the present one does.
It is clearly more accurate if a one-sided sign test (McNemar's exact test) says so.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.stats import binom

from brittle.analysis.statistics import wilson
from brittle.core.errors import BrittleError
from brittle.core.records import Record
from brittle.data.source import Item, Label
from brittle.data.stream import survey
from brittle.models.classifier import Classifier
from brittle.runner.preflight import readings
from brittle.runner.preflight.chance import at_chance
from brittle.runner.preflight.readings import TRIAL_IMAGES, Inputs, Reading
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.task import LoadedModel

LEVEL = 0.01  # for each kind of reading, and divided among its readings (Bonferroni)
STEP = 8  # images between two looks at whether a reading can still win
PRESENT = Reading("", "", "")
Answers = dict[Item, int | None]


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
    answers: Answers  # under the present reading

    def compare(self, reading: Reading, level: float) -> Better | None:
        outputs = self.context.models[self.loaded.module.name].labels.outputs
        first = self.context.items[:TRIAL_IMAGES]
        items = list(self.answers) if reading.outputs else reading.changes or first
        if unseen := [item for item in items if item not in self.answers]:
            self.answers |= self._classify(unseen, PRESENT)
        right = {item for item, answer in self.answers.items() if answer == outputs[item.label]}
        outputs = dict(reading.outputs or outputs)
        answers = {item: self.answers[item] for item in (*first, *items)}
        gains = _Tally([item for item in items if item not in right])
        losses = _Tally([item for item in items if item in right])

        # Giving up on a reading early can only make a stop rarer, so the test stays valid.
        while is_clear(ceil(gains.bounds()[1]), int(losses.bounds()[0]), level):
            if not (gains.waiting or losses.waiting):
                gain = gains.changed - losses.changed
                better = Better(reading, len(answers.keys() & right), gain, len(answers))
                return better if self._tells_classes_apart(answers, outputs, right) else None
            is_gains_turn = gains.waiting and (gains.tried <= losses.tried or not losses.waiting)
            tally = gains if is_gains_turn else losses
            step = len(items) if reading.outputs else STEP  # another order costs no pass
            part, tally.waiting = tally.waiting[:step], tally.waiting[step:]
            try:
                answers |= {} if reading.outputs else self._classify(part, reading)
            except BrittleError:  # the model doesn't take such input
                return None
            tally.tried += len(part)
            tally.changed += sum((answers[i] == outputs[i.label]) != (i in right) for i in part)
        return None

    def _tells_classes_apart(
        self, answers: Answers, outputs: Mapping[Label, int], were_right: set[Item]
    ) -> bool:
        """Even a reading that ruins the images can beat wrong labels, or favour a large class."""
        truth = np.array([outputs[item.label] for item in answers])
        guess = np.array([-1 if answer is None else answer for answer in answers.values()])
        change = (truth == guess).astype(int) - [item in were_right for item in answers]
        by_class = [change[truth == output].mean() for output in set(truth)]
        is_better = len(by_class) > 1 and sum(by_class) > 0
        return is_better and not at_chance(truth, guess, self.loaded.outputs.classes)

    def _classify(self, items: Sequence[Item], reading: Reading) -> Answers:
        """Answer as the clean study does, so that a random model gets the same draws."""
        model, reader = self.loaded.module, self.context.reader
        read = replace(reader, space=reading.space or reader.space)
        task = self.clean.load(self.context, self.clean.task(model.name, items, read=read))
        with _taking(model, reading.inputs):
            results = [result for batch in task.run(self.loaded, task) for result in batch]
        return {item: r.records[0].prediction for item, r in zip(items, results, strict=True)}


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
