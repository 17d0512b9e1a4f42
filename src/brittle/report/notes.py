"""What a reader should know about a run's data and its completeness."""

from collections.abc import Iterator, Sequence

import pandas as pd

from brittle.errors import some_of
from brittle.records import Status
from brittle.report.curves import Curve
from brittle.store.manifest import Manifest, Note

FEW_IMAGES = 30
FEW_IN_A_CLASS = 20


def data_notes(manifest: Manifest, count: int) -> Iterator[str]:
    data = manifest.data
    if data.kind == "sample":
        yield (
            f"This is the built-in sample, and {count} photographs are too few to rank models. "
            "For real data, run: brittle compare MODEL MODEL --data neurips2017 --limit 100"
        )
    elif count < FEW_IMAGES:
        yield f"With so few images ({count}), only a very large difference can show."
    if not data.labelled:
        yield (
            "The images have no labels, so each model's clean prediction stands in. Accuracy here "
            "is the share of images on which a model keeps its own answer."
        )
    if data.skipped:
        yield (
            f"Left out for every model as unreadable, {len(data.skipped)} in all: "
            f"{some_of(list(data.skipped))}."
        )


def class_notes(summary: pd.DataFrame) -> Iterator[str]:
    sizes = summary[summary.metric == "class_accuracy"].groupby("condition").n.min()
    if few := int((sizes < FEW_IN_A_CLASS).sum()):
        yield (
            f"{few} of the {len(sizes)} classes have fewer than {FEW_IN_A_CLASS} images, too few "
            "for a class's accuracy or rank to mean much."
        )


def model_notes(
    name: str, manifest: Manifest, curves: Sequence[Curve], records: pd.DataFrame
) -> Iterator[Note]:
    missed = []
    for curve in curves:
        asked = manifest.measurements[curve.about.key].images.get(name, 0)
        done = len(curve.models[name].right) if name in curve.models else 0
        if not asked:
            missed.append(curve.heading)
        elif done < asked:
            text = (
                f"{curve.heading} is unfinished, and is scored on {done} of {asked} images. "
                "Run its command again to finish it."
            )
            yield Note(text=text, model=name)
    if missed:
        text = (
            f"It hasn't met {'; '.join(missed)}, so its worst case can't be set beside the others'."
        )
        yield Note(text=text, model=name)
    invalid = records[(records.model == name) & (records.status == Status.INVALID)]
    for study, rows in invalid.groupby("study"):
        text = (
            f"On {rows.image.nunique()} of the images {study} left its radius or the pixel range. "
            "Those results count as neither robust nor fooled, and are left out of n."
        )
        yield Note(text=text, model=name)
