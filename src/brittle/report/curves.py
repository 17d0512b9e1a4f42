"""Records arranged for scoring: for each model, which images are right at which radius."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from brittle.radii import NORM_NAMES
from brittle.store.manifest import MeasurementEntry

WORST_CASE = "worst_case"


@dataclass(frozen=True)
class Curve:
    study: str
    norm: str
    title: str
    method: str
    # Images × radii: 1 right, 0 wrong, NaN no verdict. The clean study has the one radius 0.
    right: dict[str, pd.DataFrame]
    attacks: dict[str, tuple[str, ...]]  # the studies behind each model's verdicts

    @property
    def key(self) -> str:
        return f"{self.study}-{self.norm}" if self.norm else self.study

    @property
    def heading(self) -> str:
        return f"{self.title}, {NORM_NAMES[self.norm]}" if self.norm else self.title

    @property
    def radii(self) -> list[float]:
        return sorted({radius for right in self.right.values() for radius in right.columns})


def finished(records: pd.DataFrame, order: Sequence[str]) -> pd.Index:
    """The run's images up to the first one that has no record yet.

    Fragile images finish first, so scoring all that an interrupted run has would be biased.
    """
    images = pd.Index(order, name="image")
    return images[: int(np.append(images.isin(records["image"]), False).argmin())]


def measured(entry: MeasurementEntry, records: pd.DataFrame, order: Sequence[str]) -> Curve:
    """`records` are this measurement's."""
    right = {}
    for model in entry.images:
        rows = records[records["model"] == model]
        rows = rows.assign(eps=rows["eps"].fillna(0.0), correct=rows["correct"].astype(float))
        if len(images := finished(rows, order)):
            right[model] = rows.pivot(index="image", columns="eps", values="correct").loc[images]
    attacks: dict[str, tuple[str, ...]] = dict.fromkeys(right, (entry.study,))
    return Curve(entry.study, entry.norm, entry.title, entry.method, right, attacks)


def shared_images(frames: Sequence[pd.DataFrame | pd.Series]) -> pd.Index:
    """Each index is a start of the run's order, so the shortest is inside all the others."""
    return min((frame.index for frame in frames), key=len)


def broken_by(right: pd.DataFrame, radius: float) -> pd.Series:
    """An example within a smaller radius is also within this one."""
    return (right.loc[:, right.columns <= radius] == 0).any(axis=1)


def worst_case(clean: Curve, curves: Sequence[Curve]) -> Curve:
    """An image is right only if no attack in this norm broke it."""
    right, attacks = {}, {}
    for model, unattacked in clean.right.items():
        ran = {curve.study: curve.right[model] for curve in curves if model in curve.right}
        if not ran:
            continue
        images = shared_images([unattacked, *ran.values()])
        frames = [frame.loc[images] for frame in (unattacked, *ran.values())]
        columns = {}
        for radius in sorted({radius for frame in ran.values() for radius in frame.columns}):
            broken = np.any([broken_by(frame, radius) for frame in frames], axis=0)
            unknown = np.any([frame[radius].isna() for frame in frames if radius in frame], axis=0)
            columns[radius] = np.where(broken, 0.0, np.where(unknown, np.nan, 1.0))
        right[model], attacks[model] = pd.DataFrame(columns, images), tuple(sorted(ran))
    method = (
        f"An image counts as right only if it withstood every attack that ran "
        f"({', '.join(curve.title for curve in curves)}) at that radius and all smaller ones."
    )
    return Curve(WORST_CASE, curves[0].norm, "Worst case", method, right, attacks)
