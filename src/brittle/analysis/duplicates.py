"""Copies of one image are one piece of evidence, so only the first of them is scored."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.core.errors import some_of
from brittle.core.naming import FILES_ARE
from brittle.core.records import SHIFTS
from brittle.store.manifest import MeasurementEntry, Note
from brittle.store.run import ImageEntry, RunStore


def asked_for(store: RunStore, entry: MeasurementEntry) -> "Duplicates":
    """The images of the clean study or of a shift, without any that a timed run didn't finish."""
    listed = store.images(entry.key if entry.study == SHIFTS else "")
    return Duplicates(listed[: max(entry.images.values(), default=0)])


class Duplicates:
    def __init__(self, entries: Sequence[ImageEntry]) -> None:
        self.entries, self.first = entries, {entry.digest: entry for entry in reversed(entries)}
        self.is_first = [self.first[entry.digest] is entry for entry in entries]
        self.distinct = [e.image for e, first in zip(entries, self.is_first, strict=True) if first]
        self.order = pd.Index([entry.image for entry in entries])
        self._is_scored = np.array([*self.is_first, False])  # the last for an unknown image

    def are_scored(self, images: pd.Series) -> NDArray[np.bool_]:
        return np.asarray(self._is_scored[self.order.get_indexer(images)])

    def recounted(self, entry: MeasurementEntry) -> MeasurementEntry:
        """A copy in which each count of the first images counts the distinct ones."""
        images = {model: sum(self.is_first[:count]) for model, count in entry.images.items()}
        fitted_on = sum(self.is_first[: entry.fitted_on])
        return entry.model_copy(update={"images": images, "fitted_on": fitted_on})

    def notes(self) -> Iterator[Note]:
        copies = [(e, self.first[e.digest]) for e in self.entries if self.first[e.digest] is not e]
        if copies:
            named = some_of([f"{copy.image} of {first.image}" for copy, first in copies], 3)
            text = (
                f"{len(copies)} of the {len(self.entries)} images are duplicates, so every figure "
                f"is over the {len(self.distinct)} distinct ones."
            )
            yield Note(text=f"{text}{FILES_ARE}{named}.")
        if clashes := [copy.image for copy, first in copies if copy.label != first.label]:
            text = f"Duplicates that have another label than their original: {len(clashes)}."
            yield Note(text=f"{text}{FILES_ARE}{some_of(clashes)}.")
