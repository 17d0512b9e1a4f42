"""Reads a run and computes everything that any view of it shows."""

from dataclasses import dataclass

import pandas as pd

from brittle.errors import BrittleError
from brittle.report import notes as run_notes
from brittle.report import summary, trust
from brittle.report.classes import class_rows, image_classes
from brittle.report.comparisons import compare_models
from brittle.report.curves import Curve, measured, worst_case
from brittle.store.manifest import Manifest, Note
from brittle.store.run import RunStore


@dataclass(frozen=True)
class Analysis:
    manifest: Manifest
    images: list[str]
    records: pd.DataFrame
    clean: Curve
    attacks: list[Curve]
    headlines: list[Curve]  # the worst case in each norm
    summary: pd.DataFrame
    comparisons: pd.DataFrame
    notes: list[Note]

    @property
    def curves(self) -> list[Curve]:
        return [*self.headlines, self.clean, *self.attacks]

    @property
    def doubts(self) -> dict[str, str]:
        return trust.doubts(self.notes)

    def values(self, curve: Curve, metric: str) -> pd.DataFrame:
        return _select(self.summary, curve, metric)

    def tests(self, curve: Curve, metric: str) -> pd.DataFrame:
        return _select(self.comparisons, curve, metric)


def _select(table: pd.DataFrame, curve: Curve, metric: str) -> pd.DataFrame:
    return table[
        (table.study == curve.about.study)
        & (table.norm == curve.about.norm)
        & (table.metric == metric)
    ]


def analyse(store: RunStore) -> Analysis:
    manifest = store.manifest()
    if manifest is None:
        raise BrittleError(f"{store.name} has no run.json, so it is not a run folder.")
    images = [entry.image for entry in store.images()]
    records = _in_order(store.records().to_pandas(), manifest, images)
    clean, *planned = (measured(entry, records, images) for entry in manifest.measurements.values())
    attacks = [curve for curve in planned if curve.models]
    if not clean.models or any(set(curve.models) - set(clean.models) for curve in attacks):
        raise BrittleError(f"{store.name} lacks clean results. Run its command again to get them.")
    headlines = [
        worst_case(clean, [curve for curve in attacks if curve.about.norm == norm])
        for norm in dict.fromkeys(curve.about.norm for curve in attacks)
    ]

    scored, rows = [clean, *attacks, *headlines], list[summary.Row]()
    for curve in scored:
        rows += [*summary.curve_rows(curve, clean), *summary.png_rows(curve, records)]
        if curve.about.kind == "classwise":
            rows += class_rows(curve, image_classes(records, store.class_names()))
    values = summary.as_table(rows)

    texts = [*run_notes.data_notes(manifest, len(images)), *run_notes.class_notes(values)]
    texts += trust.unchecked(attacks)
    notes = [*(Note(text=text) for text in texts), *manifest.data.notes]
    for name, model in manifest.models.items():
        notes += [*model.notes, *trust.record_warnings(name, records, attacks, headlines)]
        notes += run_notes.model_notes(name, manifest, [clean, *planned], records)
    notes.sort(key=lambda note: not note.check)
    tests = compare_models(scored, trust.doubts(notes), can_rank=manifest.data.kind != "sample")
    return Analysis(manifest, images, records, clean, attacks, headlines, values, tests, notes)


def _in_order(records: pd.DataFrame, manifest: Manifest, images: list[str]) -> pd.DataFrame:
    """The same table however the work was batched or resumed."""
    studies = list(dict.fromkeys(entry.study for entry in manifest.measurements.values()))
    orders = {"study": studies, "model": list(manifest.models), "image": images}

    def rank(column: pd.Series) -> pd.Series:
        order = orders.get(column.name)
        return column if order is None else column.map({name: i for i, name in enumerate(order)})

    return records.sort_values(
        ["study", "norm", "model", "eps", "image"], key=rank, ignore_index=True
    )
