"""The bracket on a model's true accuracy: the share that is proved, and the share not broken."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from brittle.analysis.curves import Curve, Scores, complete, finished
from brittle.analysis.records import Records
from brittle.analysis.summary import Row, row, share
from brittle.core.errors import BrittleError
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import Status
from brittle.store.manifest import MeasurementEntry

PROVED, OPEN, UNBROKEN = "proved", "open", "unbroken"


def proof_curve(
    entry: MeasurementEntry, records: Records, clean: Curve, attacks: Sequence[Curve]
) -> Curve:
    """The curve whose `right` is 1 for a proved image. A proof that an attack refutes stops it."""
    models = {}
    for model in (model for model in entry.images if model in clean.models):
        rows, was_right = records.of(entry, model), clean.models[model].right[0.0]
        within = rows.groupby("image").proved_radius.max().astype(float).reindex(was_right.index)
        in_norm = [c for c in attacks if c.description.norm == entry.norm and model in c.models]
        broken_at = pd.Series(np.where(was_right == 0, 0, np.inf), was_right.index)
        for curve in in_norm:
            breaks = curve.models[model].breaks.min(axis=1).reindex(was_right.index)
            if len(both := breaks.index[breaks <= within]):
                raise _refuted(model, both[0], curve, within[both[0]])
            broken_at = np.fmin(broken_at, breaks)
        current = rows[rows.effort == entry.effort]
        if len(images := finished(was_right.index, complete(entry, current))):
            proved = pd.DataFrame({r: within[images] >= r for r in entry.radii}, dtype=float)
            unbroken = pd.DataFrame({r: broken_at[images] > r for r in entry.radii}, dtype=float)
            failed = images.isin(rows.image[rows.status == Status.NUMERICAL_FAILURE])
            studies = frozenset([entry.study])
            scores = Scores(proved, proved[[]], pd.Series(failed, images), None, studies)
            models[model] = replace(scores, unbroken=unbroken)
    return Curve(entry, models)


def _refuted(model: str, image: str, attack: Curve, radius: float) -> BrittleError:
    norm = attack.description.norm
    return BrittleError(
        f"The image {image} is both proved and broken for {model}: {attack.description.title} has "
        f"an example within the proved {NORMS[norm].title} radius of "
        f"{format_radius(radius, norm)}. So no proof of this run can be trusted. Either the "
        "model's answers have changed, or Brittle has a fault; please report it. To get the "
        "attacks' figures, run without certify in another --out."
    )


def without_upper_bounds(curve: Curve, worst_cases: Sequence[Curve]) -> Curve:
    """Blank a model's unbroken share, if its worst case or its proofs have no figure."""
    in_norm = [worst for worst in worst_cases if worst.description.norm == curve.description.norm]
    models = dict(curve.models)
    for model, scores in curve.models.items():
        behind = [each.models[model] for each in (curve, *in_norm) if model in each.models]
        if any(its.right.isna().all(axis=None) for its in behind):
            models[model] = replace(scores, unbroken=scores.right * np.nan)
    return replace(curve, models=models)


def proof_rows(curve: Curve) -> Iterator[Row]:
    for model, scores in curve.models.items():
        assert scores.unbroken is not None
        for radius, proved in scores.right.items():
            unbroken = scores.unbroken[radius]
            for metric, values in (
                (PROVED, proved),
                (OPEN, unbroken - proved),
                (UNBROKEN, unbroken),
            ):
                yield row(curve.description, model, share(metric, values), radius)
