"""Trust checks on a run's records: signs that an attack failed, rather than that a model held."""

from collections.abc import Iterator, Sequence

import pandas as pd

from brittle.analysis.curves import Curve, Scores
from brittle.analysis.statistics import ALPHA, sign_flip_p
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import Status
from brittle.store.manifest import Note

# The short form of each warning, for headlines and captions.
WARNING_LABELS = {
    "randomised": "its outputs are random",
    "batch_dependent": "its outputs depend on the batch",
    "softmax": "it returns probabilities",
    "saturated": "its logits are saturated",
    "nan": "it gave NaN",
    "zero_gradient": "its gradient is zero",
    "gradient_free": "a gradient-free attack beat the gradient ones",
    "plateau": "its accuracy barely falls as the radius grows",
}
# These leave the results on clean and corrupted images as good as they were.
OF_GRADIENTS = {"softmax", "saturated", "zero_gradient", "gradient_free", "plateau"}
SQUARE_ALLOWANCE = 0.002  # AutoAttack's own limit on the share that only Square may break
WIDE_LEAD = 0.25  # as a share of the images that the gradient attacks broke
PLATEAU_SHARE = 0.97  # of the survivors: a stray image that falls is no slope
PLATEAU_IMAGES = 10  # fewer survivors than this, or than a tenth, can all hold by luck


def record_warnings(
    model: str, faults: pd.DataFrame, attacks: Sequence[Curve], worst_cases: Sequence[Curve]
) -> list[Note]:
    found = _gradient_faults(faults[faults.model == model])
    for worst in (curve for curve in worst_cases if model in curve.models):
        alike = [
            c for c in attacks if c.description.norm == worst.description.norm and model in c.models
        ]
        found |= _gradient_free_wins(model, alike)
        found |= _plateau(worst.models[model], worst.description.norm)
    return [Note(text=text, model=model, check=check) for check, text in found.items()]


def _gradient_faults(rows: pd.DataFrame) -> dict[str, str]:
    found = {}
    if count := rows.image[rows.status == Status.NUMERICAL_FAILURE].nunique():
        found["nan"] = (
            f"On {count} of the images its logits or gradient were NaN. Those results count as "
            "neither robust nor fooled, and are left out of n."
        )
    if count := rows.image[rows.zero_gradient].nunique():
        found["zero_gradient"] = (
            f"On {count} of the images its gradient was exactly zero, so gradient attacks had "
            "nothing to follow. Such masked gradients overstate robustness. Give it a "
            "'surrogate' for the backward pass, or go by a gradient-free attack, such as the "
            "square study or the strong study's random search."
        )
    return found


def _gradient_free_wins(model: str, curves: Sequence[Curve]) -> dict[str, str]:
    for curve in (curve for curve in curves if curve.description.gradient_free):
        for radius in curve.description.radii:
            if excess := _excess(model, curve, curves, radius):
                return {
                    "gradient_free": (
                        f"At {format_radius(radius, curve.description.norm)}, a gradient-free "
                        f"attack broke {excess} more of the images than the gradient attacks did. "
                        "Its gradients may be masked, and its true accuracy may be lower still."
                    )
                }
    return {}


def _excess(model: str, curve: Curve, curves: Sequence[Curve], radius: float) -> int:
    """How many more images `curve` broke without gradients, or 0 if that is unremarkable."""
    free = curve.description.gradient_free
    broke = (curve.models[model].breaks[list(free)] <= radius).any(axis=1)
    if (
        curve.description.adaptive
    ):  # its random search runs early, and takes a few on any rugged model
        others = (curve.models[model].breaks <= radius).any(axis=1) & ~broke
        return int(broke.sum()) if broke.sum() > max(2, WIDE_LEAD * others.sum()) else 0
    if (
        curve.description.attacks != free
    ):  # in a cascade, it met only what strong attacks had missed
        return int(broke.sum()) if broke.mean() > SQUARE_ALLOWANCE else 0
    by_gradient = [
        other.models[model].breaks.drop(columns=list(other.description.gradient_free))
        for other in curves
        if other.covers(radius) and not other.description.is_gradient_free
    ]
    if not by_gradient:
        return 0
    # Square takes a few images from a short PGD on any model, so its lead must be wide and sure.
    theirs = (pd.concat(by_gradient, axis=1, join="inner") <= radius).any(axis=1)
    gaps = (broke.astype(int) - theirs).dropna().to_numpy(dtype=int)
    wide = gaps.sum() > WIDE_LEAD * theirs.sum()
    return int(gaps.sum()) if wide and sign_flip_p(gaps) < ALPHA else 0


def unchecked(curves: Sequence[Curve]) -> Iterator[str]:
    """Note each gradient-free attack that no gradient attack shares a radius with."""
    for curve in (c for c in curves if c.description.is_gradient_free):
        description = curve.description
        others = [
            c
            for c in curves
            if c.description.norm == description.norm and not c.description.gradient_free
        ]
        if others and not any(c.covers(radius) for c in others for radius in description.radii):
            yield (
                f"No gradient attack ran at the radius of {description.title}, so the two weren't "
                "compared for masked gradients. --eps gives them the same radii."
            )


def _plateau(scores: Scores, norm: str) -> dict[str, str]:
    if scores.hit is not None or NORMS[norm].meaning:  # these needn't fall to zero
        return {}
    right = scores.right
    largest = right.columns.max()
    smaller = [radius for radius in right if 0 < radius <= largest / 2]
    if not smaller:
        return {}
    before, after = right[[smaller[-1], largest]].dropna().sum()
    # A survivor with a known least distance has been broken, if further out.
    placed = 0 if scores.distance is None else scores.distance.between(largest, 1e30).sum()
    if after < PLATEAU_SHARE * before or after - placed < max(PLATEAU_IMAGES, len(right) / 10):
        return {}
    return {
        "plateau": (
            f"Its accuracy barely falls from {format_radius(smaller[-1], norm)} to "
            f"{format_radius(largest, norm)}. Either these radii are too small to trouble it, or "
            "the attacks are failing: try --eps auto, and the strong study."
        )
    }


def masked(
    notes: Sequence[Note], worst_cases: Sequence[Curve], attacks: Sequence[Curve]
) -> frozenset[str]:
    """The models whose attacks may have failed, so that they can't be named the more robust.

    A plateau alone is no such sign if a cascade that has random search met it.
    """

    def searched(model: str, worst: Curve) -> bool:
        here = [c.description for c in attacks if model in c.models and c.covers(worst.radii[-1])]
        here = [description for description in here if description.norm == worst.description.norm]
        is_random = worst.models[model].selection is not None  # then the cascade has none
        return not is_random and any(a.gradient_free and not a.is_gradient_free for a in here)

    def explained(note: Note) -> bool:
        met = [worst for worst in worst_cases if note.model in worst.models]
        flat = [
            worst for worst in met if _plateau(worst.models[note.model], worst.description.norm)
        ]
        return note.check == "plateau" and all(searched(note.model, worst) for worst in flat)

    return frozenset(note.model for note in notes if note.check and not explained(note))


def warnings_by_model(notes: Sequence[Note]) -> dict[str, str]:
    """For each flagged model, its warnings in a few words."""
    checks = [note for note in notes if note.check]
    return {
        model: "; ".join(WARNING_LABELS[note.check] for note in checks if note.model == model)
        for model in dict.fromkeys(note.model for note in checks)
    }
