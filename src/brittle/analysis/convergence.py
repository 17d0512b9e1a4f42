"""Whether more work would lower an accuracy: its curve against passes, and what to note."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from brittle.analysis.curves import Curve, attacks_at
from brittle.analysis.records import Records
from brittle.analysis.statistics import mean_interval
from brittle.analysis.summary import Row, Value, row, share
from brittle.core.errors import some_of
from brittle.core.radii import NORMS, format_radius
from brittle.store.manifest import Manifest, Note

EFFORTS = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # as shares of the run's own
BEFORE = "before"  # the condition of the point at which the search has spent nothing
FALLING = 0.005  # of the images, lost in the last doubling of the effort
MOST_EFFORT = 16.0  # that a run rises to by itself
WEAK = ("fgsm", "pgd_quick", "transfer")
LEAST_BUDGETS = {"steps": 10, "queries": 100}  # an attack with less is weak
UNTOUCHED = 0.02  # of the images that are right when clean


class Fall(NamedTuple):
    """What the last doubling of an adaptive cascade's effort cost one model, where it cost most."""

    effort: float
    radius: float
    lost: int
    images: int

    @property
    def goes_on(self) -> bool:
        return self.lost > max(1, FALLING * self.images)


def _at_effort(
    right: pd.DataFrame, rows: pd.DataFrame, effort: float
) -> tuple[pd.DataFrame, pd.Series]:
    """Which images a lower effort would have left right at each radius, and each one's passes.

    A search at a lower effort is the start of one at a higher, so the records hold both. A negative
    effort is no search at all.
    """
    searched = rows.round_passes.notna() & rows.image.isin(right.index)
    rows = rows.loc[
        searched, ["image", "eps", "attack", "queries", "round_passes", "round_efforts"]
    ]
    passes = dict.fromkeys(right.index, 0)
    stopped: dict[str, float] = {}  # the radius at which each image would have been left
    for record in rows.sort_values("eps", ascending=False).itertuples():
        if record.image not in stopped:
            ends = [0, *record.round_passes]
            unmet = np.flatnonzero(np.array([0, *record.round_efforts]) > effort)
            passes[record.image] += ends[unmet[0]] if len(unmet) else record.queries
            if len(unmet) and record.attack:
                stopped[record.image] = record.eps
    left_at = pd.Series(stopped, dtype=float).reindex(right.index).to_numpy()
    spared = left_at[:, None] >= right.columns.to_numpy()
    return right.mask(spared, 1.0), pd.Series(passes, dtype=float)


def _traced(curve: Curve, records: Records) -> Iterator[tuple[str, float, pd.DataFrame]]:
    """Yield each model whose lower efforts can be read, with its effort and its records."""
    for model, scores in curve.models.items():
        # A random model's searches never stop early, so they leave no trace to read.
        if (effort := curve.description.effort_for(model)) and scores.selection is None:
            yield model, effort, records.of(curve.description, model)


def effort_rows(curve: Curve, records: Records) -> Iterator[Row]:
    """Yield what an adaptive cascade's lower efforts would have found."""
    for model, effort, rows in _traced(curve, records):
        for lower in (-1, *(part * effort for part in EFFORTS)):
            right, passes = _at_effort(curve.models[model].right, rows, lower)
            name = BEFORE if lower < 0 else f"{lower:g}"
            for value in _effort_values(right, passes):
                yield row(curve.description, model, value, condition=name)


def _effort_values(right: pd.DataFrame, passes: pd.Series) -> Iterator[Value]:
    yield share("accuracy_by_effort", right.mean(axis=1, skipna=False))
    yield Value("passes_by_effort", passes.mean(), *mean_interval(passes.to_numpy()), len(passes))


def last_falls(curve: Curve, records: Records) -> dict[str, Fall]:
    falls = {}
    for model, effort, rows in _traced(curve, records):
        right = curve.models[model].right
        lost = (_at_effort(right, rows, effort / 2)[0] - right).sum()
        falls[model] = Fall(effort, lost.idxmax(), round(lost.max()), len(right))
    return falls


def weak_attacks(worst: Curve, attacks: Sequence[Curve], manifest: Manifest) -> Iterator[Note]:
    """Note images that are left standing at a radius where no thorough attack ran."""
    norm = worst.description.norm
    if all(curve.description.target for curve in attacks if curve.description.norm == norm):
        text = (
            "The attacks were targeted, so go by their hit rate. Untargeted ones would leave a "
            "lower accuracy."
        )
        yield Note(text=text, gap="weak_attacks")
        return
    radii = {
        radius
        for model, scores in worst.models.items()
        for radius, right in scores.right.items()
        if radius
        and right.sum()
        and lacking_attack(attacks_at(attacks, model, norm, radius), manifest.models[model].access)
    }
    if radii:
        at = some_of([format_radius(radius, norm) for radius in sorted(radii)])
        text = (
            f"Only weak attacks ran at {NORMS[norm].title} {at}, so the accuracy there may be far "
            "too high. Run the strong study at these radii."
        )
        yield Note(text=text, gap="weak_attacks")


def lacking_attack(ran: Sequence[Curve], access: str) -> str:
    """Why these attacks can't vouch for an accuracy, by its name for --allow, or else nothing."""
    if not (ran := [curve for curve in ran if not curve.description.target]):
        return "targeted"
    if access == "gradients" and ran[0].description.norm != "spatial":  # whose grid is exhaustive
        ran = [curve for curve in ran if not curve.description.is_gradient_free]
    if not ran:
        return "no_gradient"
    return "weak_attacks" if all(map(is_weak, ran)) else ""


def is_weak(curve: Curve) -> bool:
    description, settings = curve.description, curve.description.settings
    if description.is_own:
        return False
    # Random search is only the last stage of an attack that also has gradients.
    budgets = LEAST_BUDGETS.keys() - (set() if description.is_gradient_free else {"queries"})
    cut_short = any(0 < settings.get(key, 0) < LEAST_BUDGETS[key] for key in budgets)
    return bool(cut_short or description.target) or description.study in WEAK


def uninformative_radii(worst: Curve, clean: Curve) -> Iterator[str]:
    """Note radii that are all too small, or all too large, to tell anything."""
    kept = [s.right[clean.was_right(m, s.right.index)].mean() for m, s in worst.models.items()]
    shares, norm = pd.concat(kept).drop(0.0, errors="ignore"), worst.description.norm
    alike = (shares > 1 - UNTOUCHED).all() or (shares < UNTOUCHED).all()
    if alike and len(shares) and not (worst.distances or NORMS[norm].meaning):
        fate = "every model all but untouched" if shares.min() > 0.5 else "no model standing"
        yield f"These {NORMS[norm].title} radii leave {fate}. --eps auto finds better ones."
