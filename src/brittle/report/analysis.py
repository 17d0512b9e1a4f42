"""Reads a run and computes everything that any view of it shows."""

from dataclasses import dataclass

import pandas as pd

from brittle.errors import BrittleError, some_of
from brittle.report.comparisons import compare_models
from brittle.report.curves import Curve, measured, worst_case
from brittle.report.summary import summarise
from brittle.store.manifest import Manifest, Note
from brittle.store.run import RunStore

FEW_IMAGES = 30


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

    def values(self, curve: Curve, metric: str) -> pd.DataFrame:
        return _select(self.summary, curve, metric)

    def tests(self, curve: Curve, metric: str) -> pd.DataFrame:
        return _select(self.comparisons, curve, metric)


def _select(table: pd.DataFrame, curve: Curve, metric: str) -> pd.DataFrame:
    return table[
        (table.study == curve.study) & (table.norm == curve.norm) & (table.metric == metric)
    ]


def analyse(store: RunStore) -> Analysis:
    manifest = store.manifest()
    if manifest is None:
        raise BrittleError(f"{store.name} has no run.json, so it is not a run folder.")
    images = [entry.image for entry in store.images()]
    records = _in_order(store.records().to_pandas(), manifest, images)
    curves = {
        key: measured(
            entry, records[(records.study == entry.study) & (records.norm == entry.norm)], images
        )
        for key, entry in manifest.measurements.items()
    }
    notes = _notes(manifest, curves, records)
    clean = curves.pop("clean")
    if not clean.right or any(set(curve.right) - set(clean.right) for curve in curves.values()):
        raise BrittleError(f"{store.name} lacks clean results. Run its command again to get them.")
    attacks = [curve for curve in curves.values() if curve.right]
    headlines = [
        worst_case(clean, [curve for curve in attacks if curve.norm == norm])
        for norm in dict.fromkeys(curve.norm for curve in attacks)
    ]
    scored = [clean, *attacks, *headlines]
    comparisons = compare_models(scored, can_rank=manifest.data.kind != "sample")
    return Analysis(
        manifest, images, records, clean, attacks, headlines,
        summarise(scored, clean), comparisons, notes,
    )  # fmt: skip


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


def _notes(manifest: Manifest, curves: dict[str, Curve], records: pd.DataFrame) -> list[Note]:
    data = manifest.data
    texts = []
    count = max(
        curve_images
        for entry in manifest.measurements.values()
        for curve_images in entry.images.values()
    )
    if data.kind == "sample":
        texts.append(
            f"This is the built-in sample, and {count} photographs are too few to rank models. "
            "For real data, run: brittle compare MODEL MODEL --data neurips2017 --limit 100"
        )
    elif count < FEW_IMAGES:
        texts.append(f"With so few images ({count}), only a very large difference can show.")
    if not data.labelled:
        texts.append(
            "The images have no labels, so each model's clean prediction stands in. Accuracy here "
            "is the share of images on which a model keeps its own answer."
        )
    if data.skipped:
        texts.append(
            f"Left out for every model as unreadable, {len(data.skipped)} in all: "
            f"{some_of(list(data.skipped))}."
        )
    notes = [*(Note(text=text) for text in texts), *data.notes]

    for name, model in manifest.models.items():
        notes += model.notes
        for key, curve in curves.items():
            asked = manifest.measurements[key].images.get(name, 0)
            if (done := len(curve.right.get(name, ()))) < asked:
                text = (
                    f"{curve.heading} is unfinished, and is scored on {done} of {asked} images. "
                    "Run its command again to finish it."
                )
                notes.append(Note(text=text, model=name))
        unjudged = records[(records.model == name) & records.correct.isna()]
        for status, rows in unjudged.groupby("status"):
            cause = (
                "an attack left its radius or the pixel range"
                if status == "invalid"
                else "its logits or gradient were NaN"
            )
            text = (
                f"On {rows.image.nunique()} of the images {cause}. Those results count as neither "
                "robust nor fooled, and are left out of n."
            )
            notes.append(Note(text=text, model=name))
    return notes
