"""A run's records, which stay compressed until one study's and model's are needed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from brittle.analysis.duplicates import Duplicates, asked_for
from brittle.core.records import NOISE, SHIFTS, TRANSFORMS, Description, Status
from brittle.store.manifest import Manifest
from brittle.store.run import RECORDS, RunStore

CLEAN_COLUMNS = ["model", "image", "label", "prediction", "confidence"]
LIST_COLUMNS = [field.name for field in RECORDS if pa.types.is_list(field.type)]
FAULT_COLUMNS = ["study", "norm", "model", "image", "status", "correct", "zero_gradient"]


class Records:
    """Each method but `whole` leaves out the copies of an image. Order is as in the run."""

    def __init__(self, store: RunStore, manifest: Manifest, duplicates: Duplicates) -> None:
        self._store, self._manifest = store.records_in_memory(), manifest
        self._images = duplicates
        self._shifts = {
            key: asked_for(store, entry)
            for key, entry in manifest.measurements.items()
            if entry.study == SHIFTS
        }
        self._files: dict[tuple[str, str, str, str], list[tuple[str, str]]] = defaultdict(list)
        self.exported: set[tuple[str, str]] = set()  # the studies and norms that have PNG files
        faults = [RECORDS.empty_table().select(FAULT_COLUMNS)]
        for name in self._store.record_names():
            if table := self._store.table(name, RECORDS):
                keys = ("study", "norm", "model", "source", "condition")
                study, norm, model, source, condition = (table[key][0].as_py() for key in keys)
                condition = condition if study in (TRANSFORMS, SHIFTS) else ""
                self._files[study, norm, condition, model].append((source, name))
                if table["png_fooled"].null_count < len(table):
                    self.exported.add((study, norm))
                faults.append(_faulty(table))
        asked = [image for each in (duplicates, *self._shifts.values()) for image in each.order]
        found = pa.concat_tables(faults).to_pandas()
        self.faults: pd.DataFrame = found[found.image.isin(asked)]
        self.studies = {study for study, *_ in self._files}
        with_records = {model for *_, model in self._files}
        self.models = [
            m for m in dict.fromkeys([*manifest.models, *with_records]) if m in with_records
        ]
        sources = {source for files in self._files.values() for source, _ in files}
        self._sources = list(dict.fromkeys([*manifest.models, *sorted(sources - {NOISE}), NOISE]))
        clean = [self.of(manifest.measurements["clean"], model) for model in manifest.models]
        self.clean = pd.concat([rows[CLEAN_COLUMNS] for rows in clean], ignore_index=True)

    def images(self, description: Description) -> Duplicates:
        """The run's images, or a shifted test set's own."""
        return self._shifts.get(description.key, self._images)

    def of(self, description: Description, model: str) -> pd.DataFrame:
        return self._joined(self._names(description, model), self.images(description))

    def by_model(self, description: Description) -> Iterator[tuple[str, pd.DataFrame]]:
        for model in self.models:
            if len(rows := self.of(description, model)):
                yield model, rows

    def by_file(self, description: Description, model: str) -> Iterator[pd.DataFrame]:
        """Each part has all the records of its images, from one source."""
        for name in self._names(description, model):
            yield self._joined([name], self.images(description))

    def whole(self) -> pd.DataFrame:
        """Every record, in a new frame that the caller may change."""
        rows = self._whole.copy()
        for column in LIST_COLUMNS:  # a frame's copy shares the arrays in its cells
            rows[column] = rows[column].map(np.copy, na_action="ignore")
        return rows

    @cached_property
    def _whole(self) -> pd.DataFrame:
        studies = list(dict.fromkeys(e.study for e in self._manifest.measurements.values()))
        table = self._store.records().to_pandas()
        first = {"study": studies, "norm": None, "model": list(self._manifest.models)}
        named = table.study.isin([TRANSFORMS, SHIFTS])
        parts = [self._sorted(table[~named], self._images, **first)]
        for entry in (entry for entry in self._manifest.measurements.values() if entry.condition):
            own = table[(table.study == entry.study) & (table.condition == entry.condition)]
            parts.append(self._sorted(own, self.images(entry), **first))
        return pd.concat(parts, ignore_index=True)

    def _names(self, of: Description, model: str) -> list[str]:
        files = self._files.get((of.study, of.norm, of.condition, model), [])
        return [name for _, name in sorted(files, key=lambda file: self._sources.index(file[0]))]

    def _joined(self, names: Sequence[str], images: Duplicates) -> pd.DataFrame:
        tables = [self._store.table(name, RECORDS) for name in names]
        rows = pa.concat_tables([RECORDS.empty_table(), *tables]).to_pandas()
        return self._sorted(rows[images.are_scored(rows.image)], images)

    def _sorted(
        self, rows: pd.DataFrame, images: Duplicates, **first: Sequence[str] | None
    ) -> pd.DataFrame:
        """Sort the records, so that batching and resuming don't change their order."""
        orders = {**first, "source": self._sources, "eps": None, "image": images.order}

        def rank(column: pd.Series) -> pd.Series:
            order = orders[column.name]
            if order is None:
                return column
            index = order if isinstance(order, pd.Index) else pd.Index(order)
            return pd.Series(index.get_indexer(column))

        rows = rows[images.order.get_indexer(rows.image) >= 0]
        return rows.sort_values(list(orders), key=rank, ignore_index=True)


def _faulty(table: pa.Table) -> pa.Table:
    """One row for each image and kind of fault."""
    unjudged = pc.field("status").isin([Status.NUMERICAL_FAILURE.value, Status.INVALID.value])
    rows = table.select(FAULT_COLUMNS).filter(unjudged | pc.field("zero_gradient"))
    return rows.group_by(FAULT_COLUMNS, use_threads=False).aggregate([])
