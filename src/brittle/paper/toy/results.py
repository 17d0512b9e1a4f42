"""The toy experiment's results, from its folder alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brittle.analysis.statistics import mean_interval, wilson
from brittle.paper.toy.figures import Perturbations, toy_drawings
from brittle.paper.toy.store import ATTACKS, CLASSES, MULTISTART, NetworkEntry, Pixels, ToyStore
from brittle.paper.toy.tables import toy_tables, toy_text
from brittle.report.formats import Section
from brittle.store.files import DiskFiles

KEYS = ["model", "condition", "metric"]
SHARES = ("shift_accuracy", "aligned_shift_accuracy", "fooled", "outside_share", "repeated_share")
Measure = tuple[str, str, float]  # condition, metric, value


@dataclass(frozen=True)
class Toy:
    values: pd.DataFrame  # model, condition, metric, value, low, high, n: over the seeds
    per_seed: pd.DataFrame  # model, seed, condition, metric, value
    settings: dict[str, Any]
    images: Pixels
    perturbations: Perturbations  # of each network's first seed that learnt
    shifted: pd.DataFrame  # model, seed, shift, kept: the share of the margin

    def section(self) -> Section:
        attacks = _attacks(self.settings)
        return Section(
            "toy",
            "The toy experiment",
            toy_text(self.values, self.images, attacks),
            toy_tables(self.values, self.settings["pgd_radius"], attacks),
            toy_drawings(self.images, self.perturbations, self.shifted, attacks),
        )


def read_toy(folder: Path) -> Toy | None:
    """Read the results, or return None if the experiment is missing or unfinished."""
    store = ToyStore(DiskFiles(folder.expanduser()))
    manifest, images = store.manifest(), store.pixels()
    if manifest is None or images is None:
        return None
    attacks = _attacks(manifest.settings)
    rows: list[tuple[Any, ...]] = []
    shifted: list[tuple[Any, ...]] = []
    shown: Perturbations = {}
    for model in manifest.settings["networks"].split(","):
        for seed in range(manifest.settings["seeds"]):
            if (entry := store.network(model, seed)) is None:
                return None
            measures = [("", "parameters", entry.parameters / 1e6), ("", "learnt", entry.learnt)]
            if entry.learnt:
                records = store.run(seed).records().to_pandas()
                records = records[(records.model == model) & records.study.isin(attacks)]
                if len(records) < len(attacks) * len(CLASSES):
                    return None
                changes = {
                    (r.study, r.label): store.adversarial(seed, r.file) - images[r.label]
                    for r in records.itertuples()
                    if r.file
                }
                shown.setdefault(model, changes)
                shifted += [(model, seed, *point) for point in _margin_kept(entry).items()]
                measures += [*_shifts(entry), *_successes(records, images)]
                measures += _shapes(changes, images)
            rows += [(model, seed, *measure) for measure in measures]
    per_seed = pd.DataFrame(rows, columns=["model", "seed", "condition", "metric", "value"])
    per_seed = per_seed.astype({"value": float})
    curves = pd.DataFrame(shifted, columns=["model", "seed", "shift", "kept"])
    return Toy(_over_seeds(per_seed), per_seed, manifest.settings, images, shown, curves)


def spread(change: Pixels, images: Pixels, label: int) -> tuple[float, float]:
    """The shares of a change's energy outside the two stripes, and in new stripes there.

    Noise lies outside too. So the second share counts only what is constant along the other
    class's stripe and varies across it.
    """
    grey = images[0, 0, 0] > 0  # the same rows as columns
    outside = change[:, grey][:, :, grey].astype(float)
    lines = outside.mean(axis=1 if label else 2)
    lines -= lines.mean(axis=1, keepdims=True)  # a change of brightness is no stripe
    energy = np.square(change, dtype=float).sum()
    return np.square(outside).sum() / energy, grey.sum() * np.square(lines).sum() / energy


def _attacks(settings: dict[str, Any]) -> list[str]:
    return [name for name in ATTACKS if name != MULTISTART or settings["starts"]]


def _margin_kept(entry: NetworkEntry) -> dict[int, float]:
    """The share of the margin left at each shift, summed over both images to cancel class bias."""
    margins = entry.margins | entry.aligned_margins
    return {shift: sum(pair) / sum(margins[0]) for shift, pair in margins.items()}


def _shifts(entry: NetworkEntry) -> Iterator[Measure]:
    for kind, margins in (("shift", entry.margins), ("aligned_shift", entry.aligned_margins)):
        if len(moved := np.array([pair for shift, pair in margins.items() if shift])):
            yield "", f"{kind}_accuracy", (moved > 0).mean()
            yield "", f"{kind}_margin", moved.mean() / np.mean(margins[0])


def _successes(records: pd.DataFrame, images: Pixels) -> Iterator[Measure]:
    """Yield each attack's results. A mean distance needs an example for both images."""
    searches = records[records.study != "pgd"]
    distances = searches.pivot(index="label", columns="study", values="distance")
    distances = distances.astype(float).fillna(np.inf)
    for attack in distances:
        yield attack, "not_found", np.isinf(distances[attack]).sum()
        if np.isfinite(mean := distances[attack].mean()):
            yield attack, "mean_distance", mean
    if np.isfinite(mean := distances.min(axis=1).mean()):
        # The boundary crosses the line between the images, even where C&W and DDN missed it.
        yield "", "least_distance", min(mean, float(np.linalg.norm(images[0] - images[1])) / 2)
    if len(correct := records.correct[records.study == "pgd"].dropna()):
        yield "pgd", "fooled", 1 - correct.astype(float).mean()


def _shapes(changes: dict[tuple[str, int], Pixels], images: Pixels) -> Iterator[Measure]:
    for attack in ATTACKS:
        shares = [spread(c, images, label) for (a, label), c in changes.items() if a == attack]
        if shares:
            outside, repeated = np.mean(shares, axis=0)
            yield attack, "outside_share", outside
            yield attack, "repeated_share", repeated


def _over_seeds(per_seed: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (*key, *_estimate(key[-1], group.to_numpy()), len(group))
        for key, group in per_seed.groupby(KEYS, sort=False).value
    ]
    return pd.DataFrame(rows, columns=[*KEYS, "value", "low", "high", "n"])


def _estimate(metric: str, values: Any) -> tuple[float, float, float]:
    if metric in ("parameters", "not_found"):  # a count is its own interval
        count = values[0] if metric == "parameters" else values.sum()
        return count, count, count
    mean = values.mean()
    if metric == "learnt":
        return mean, *wilson(values.sum(), len(values))
    low, high = mean_interval(values, floor=-np.inf if metric.endswith("margin") else 0)
    return mean, low, min(high, 1) if metric in SHARES else high
