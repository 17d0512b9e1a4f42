"""The scorecard: a row for each model or group, and a column for each thing measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve, overall
from brittle.analysis.grids import Grid
from brittle.analysis.groups import deviation_in
from brittle.analysis.looks import at_its_look
from brittle.analysis.proofs import PROVED
from brittle.analysis.slices import clean_slices, weakest
from brittle.analysis.statistics import wilson
from brittle.analysis.withholding import WITHHELD
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import UNION

BEST = "best"
FEWER_ATTACKS = "distrusted"


class Entry(NamedTuple):
    value: float
    low: float = np.nan
    high: float = np.nan
    mark: str = ""
    deviation: float = np.nan  # over a group's members
    where: str = ""  # the slice or the class, if it is the weakest one
    cause: str = ""  # if it is withheld


@dataclass(frozen=True)
class Column:
    key: str  # its name in scorecard.csv
    title: str
    unit: Literal["share", "distance", "count", "milliseconds"]
    entries: dict[str, Entry]
    norm: str = ""


@dataclass(frozen=True)
class Scorecard:
    members: dict[str, list[str]]  # of each row, from the most robust down
    columns: list[Column]

    @property
    def withheld(self) -> dict[str, str]:
        """For each row that has withheld figures, the causes."""
        found = {}
        for name in self.members:
            causes = [c.entries[name].cause for c in self.columns if name in c.entries]
            if text := " ".join(dict.fromkeys(filter(None, causes))):
                found[name] = text
        return found

    def frame(self) -> pd.DataFrame:
        table: dict[str, object] = {
            "model": list(self.members),
            "members": [len(members) for members in self.members.values()],
        }
        for column in self.columns:
            found = [column.entries.get(name, Entry(np.nan)) for name in self.members]
            values, lows, highs, marks, _, places, _ = zip(*found, strict=True)
            table[column.key] = values
            if column.unit != "count":
                table |= {f"{column.key}_low": lows, f"{column.key}_high": highs}
            if column.key.startswith("weakest_"):
                table[f"{column.key}_name"] = places
            elif column.unit in ("share", "distance"):
                table[f"{column.key}_mark"] = marks
        if withheld := self.withheld:
            table[WITHHELD] = [withheld.get(name, "") for name in self.members]
        return pd.DataFrame(table)


@at_its_look
def scorecard(analysis: Analysis) -> Scorecard:
    view = analysis.headline.by_group
    columns = list(_measured(view))
    if view.has_clean and view.manifest.data.labelled:
        columns += _weakest(view)
        if errors := entries(view, view.clean, "ece"):
            columns.append(Column("ece", "Calibration error", "share", errors))
    if agreements := entries(view, view.clean, "agreement"):
        columns.append(Column("agreement", "Agrees with its original", "share", agreements))
    sizes = {
        name: Entry(fmean(view.manifest.models[member].parameters for member in members))
        for name, members in view.members.items()
    }
    columns.append(
        Column("parameters", "Parameters", "count", {n: e for n, e in sizes.items() if e.value})
    )
    columns.append(Column("inference_ms", "Inference, ms", "milliseconds", _inference_times(view)))
    return Scorecard({name: view.members[name] for name in best_first(view)}, columns)


def best_first(view: Analysis) -> list[str]:
    """Order the rows by the verdict's own metric. Fewer attacks, and then no figure, come last."""
    results: list[Curve | Grid] = [*view.worst_cases, *view.grids, view.clean]
    result = results[0]
    metric = "accuracy" if result is view.clean else "mean_accuracy"
    rows = view.values(result, result.metric if isinstance(result, Grid) else metric)
    value = overall(rows, result.description).set_index("model").value.dropna()
    fewer = _met_less(result)
    return sorted(
        view.members, key=lambda name: (name not in value, name in fewer, -value.get(name, 0))
    )


def _met_less(result: Curve | Grid) -> set[str]:
    """The rows that met only some of the attacks that another met, and so look better."""
    met = {n: s.studies for n, s in result.models.items()} if isinstance(result, Curve) else {}
    return {name for name, ours in met.items() if any(ours < theirs for theirs in met.values())}


def _measured(view: Analysis) -> Iterator[Column]:
    if view.has_clean and view.manifest.data.labelled:
        yield Column("clean", "Clean", "share", entries(view, view.clean, "accuracy"))
        if own := _own_clean(view):
            yield Column("own_clean", "Clean, own preprocessing", "share", own)
    proofs = {(c.description.norm, r): c for c in view.proofs for r in c.radii if r}
    for worst in view.worst_cases:
        norm, title = worst.description.norm, NORMS[worst.description.norm].title
        for radius in filter(None, worst.radii):
            at, found = format_radius(radius, norm), entries(view, worst, "accuracy", radius)
            yield Column(f"worst_case_{norm}_{at}", f"{title} {at}", "share", found, norm)
            if curve := proofs.pop((norm, radius), None):
                yield _proved(view, curve, radius)
            if found := entries(view, worst, "hit_rate", radius):
                yield Column(
                    f"hit_rate_{norm}_{at}", f"Hit rate, {title} {at}", "share", found, norm
                )
        if worst.distances:
            kind = "mean" if view.of_groups else "median"
            found = entries(view, worst, f"{kind}_distance")
            heading = f"{kind.capitalize()} {title} distance"
            yield Column(f"{kind}_distance_{norm}", heading, "distance", found, norm)
    yield from (_proved(view, curve, radius) for (_, radius), curve in proofs.items())
    for union in view.unions:
        yield Column(UNION, union.description.title, "share", entries(view, union, "accuracy"))
    for grid in view.grids:
        twice = sum(other.description.study == grid.description.study for other in view.grids) > 1
        key = grid.description.key if twice else grid.description.study
        title = grid.description.heading if twice else grid.description.title
        if name := grid.description.condition:
            key = f"{grid.description.study.removesuffix('s')}_{name}"
        yield Column(key, title, "share", entries(view, grid, grid.metric))


def _proved(view: Analysis, curve: Curve, radius: float) -> Column:
    norm = curve.description.norm
    at, found = format_radius(radius, norm), entries(view, curve, PROVED, radius)
    return Column(f"proved_{norm}_{at}", f"Proved, {NORMS[norm].title} {at}", "share", found, norm)


def entries(
    view: Analysis, result: Curve | Grid, metric: str, radius: float | None = None
) -> dict[str, Entry]:
    """Each row's value of a metric, marked if it is the best, withheld, or of fewer attacks."""

    def here(table: pd.DataFrame) -> pd.DataFrame:
        return overall(table if radius is None else table[table.eps == radius], result.description)

    rows, wins = here(view.values(result, metric)), here(view.tests(result, metric))
    values, fewer = rows.dropna(subset="value"), _met_less(result)
    rivals, listed = set(values.model), set(rows.model)

    def mark(name: str) -> str:
        if name in fewer:
            return FEWER_ATTACKS
        won = wins[wins.better == name]
        return BEST if len(won) and rivals <= {*won.model_a, *won.model_b} else ""

    return {
        row.model: Entry(row.value, row.low, row.high, mark(row.model), deviation_in(row))
        for row in values.itertuples()
    } | {
        name: Entry(np.nan, mark=WITHHELD, cause=cause)
        for name, cause in view.withheld(result).items()
        if name in listed
    }


def _own_clean(view: Analysis) -> dict[str, Entry]:
    """Each row's clean accuracy under its own preprocessing, where the run's is another."""
    found = {}
    for name, members in view.members.items():
        counts = [own for member in members if (own := view.manifest.models[member].own_clean)]
        if len(counts) == len(members) and name not in view.withheld(view.clean):
            share = fmean(own.right / own.images for own in counts)
            images = min(own.images for own in counts)
            found[name] = Entry(share, *wilson(share * images, images))
    return found


def _weakest(view: Analysis) -> Iterator[Column]:
    """Each row's least accurate slice, and likewise its least accurate class."""
    slices, classes = clean_slices(view), view.slicing.of_classes
    for kind in ("slice", "class"):
        found, here = {}, [each for each in slices if (each.by == classes) == (kind == "class")]
        for name in view.members:
            if picked := weakest([each for each in here if each.model == name]):
                least, low, high = picked
                where = least.name if kind == "class" else f"{least.by}={least.name}"
                found[name] = Entry(least.right / least.images, low, high, where=where)
        if found or kind == "class":
            yield Column(f"weakest_{kind}", f"Weakest {kind}", "share", found)


def _inference_times(view: Analysis) -> dict[str, Entry]:
    """The least time for one image, of the models that were timed on the same hardware.

    Other work on the machine lasts through all the passes, so their spread gives no interval.
    """
    models, found = view.manifest.models, {}
    hardware = next((m.timed_on for m in reversed(models.values()) if m.timed_on), "")
    for name, members in view.members.items():
        timed = [models[member] for member in members if models[member].timed_on == hardware]
        if times := [time for model in timed for time in model.latencies]:
            found[name] = Entry(1000 * min(times))
    return found
