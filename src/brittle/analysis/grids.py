"""Grids: studies that score each image in many cells, each a source, condition and radius."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.curves import Curve, Scores, complete, finished, scored
from brittle.analysis.records import Records
from brittle.analysis.summary import Row, accuracy_values, row, share
from brittle.core.records import NOISE, SAVED, SHIFTS
from brittle.distortions.alexnet import STANDARD
from brittle.store.manifest import MeasurementEntry


class GridType(NamedTuple):
    """How the studies of one stored `kind` are analysed, and worded in a ranking."""

    under: str = ""  # ends "is least accurate under"; if empty, the study's title does
    basis: str = "Mean accuracy over all the conditions."
    has_sources: bool = False  # its examples are made on one model and shown to the others
    in_worst_case: bool = False
    tests_each_cell: bool = True
    lists_failures: bool = False  # its conditions are met in use, so it has a calibration too


OTHER_SOURCES = (
    "Mean accuracy on the examples made on the other models. Those differ for each model, so a "
    "pair is tested only on the sources that are neither of the two."
)
GRID_TYPES = {
    "conditions": GridType(lists_failures=True),
    "transfer": GridType("transferred examples", OTHER_SOURCES, True, in_worst_case=True),
    "universal": GridType("other models' universal perturbations", OTHER_SOURCES, True),
    "corruptions": GridType(
        "corruptions", "Mean accuracy over the corruptions and severities.", lists_failures=True
    ),
    "frequency": GridType(
        "frequency filters", "Mean accuracy over all the filters and bandwidths."
    ),
    "fourier": GridType(
        "Fourier noise", "Mean accuracy over the frequencies of the map.", tests_each_cell=False
    ),
}


class Cell(NamedTuple):
    source: str = ""
    condition: str = ""
    eps: float | None = None

    @property
    def made_by(self) -> str:
        """The source model's name, which a stored perturbation's source adds a word to."""
        return self.source.removesuffix(SAVED)

    def made_on(self, *models: str) -> bool:
        return self.source in models or self.made_by in models


OVERALL = Cell()


@dataclass(frozen=True)
class Grid:
    description: MeasurementEntry
    # For each model and cell, each image: 1 right, 0 wrong, NaN no result.
    models: dict[str, dict[Cell, pd.Series]]

    @property
    def type(self) -> GridType:
        return GRID_TYPES[self.description.kind]

    @property
    def is_shifted(self) -> bool:
        """Whether it has images of its own, and not the run's."""
        return self.description.study == SHIFTS

    @property
    def is_apart(self) -> bool:
        """Whether it is scored on other images than the run's first, as after fitting on those."""
        return self.is_shifted or bool(unscored(self.description))

    @property
    def overall(self) -> Cell:
        """Where its headline figure stands: over all its cells, or in the only one."""
        return Cell(condition=self.description.condition)

    @property
    def metric(self) -> str:
        return "accuracy" if self.description.condition else "mean_accuracy"

    @property
    def cells(self) -> list[Cell]:
        return list({cell: None for results in self.models.values() for cell in results})

    def images(self, model: str) -> pd.Index:
        return next(iter(self.models[model].values())).index

    @property
    def counts(self) -> dict[str, int]:
        """How many of the run's first images each model has finished, with those for fitting."""
        return {m: unscored(self.description) + len(self.images(m)) for m in self.models}

    def first(self, counts: Mapping[str, int]) -> "Grid":
        skipped = unscored(self.description)
        models = {
            model: {cell: right.iloc[: counts[model] - skipped] for cell, right in cells.items()}
            for model, cells in self.models.items()
        }
        return Grid(self.description, models)

    def groups(self, *models: str) -> dict[Cell, list[Cell]]:
        """The cells behind each mean, of those that all these models have results for.

        There is a mean for each corruption or filter, and an overall one. That leaves out random
        noise and the examples made on any of these models, which are white-box attacks.
        """
        if self.description.condition:
            return {self.overall: [self.overall]}
        groups: dict[Cell, list[Cell]] = {}
        for cell in self.shared_cells(*models):
            if "/" in cell.condition:
                groups.setdefault(Cell(condition=family(cell)), []).append(cell)
            if cell.source != NOISE and not cell.made_on(*models):
                groups.setdefault(OVERALL, []).append(cell)
        if set(STANDARD) <= set(map(family, groups.get(OVERALL, ()))):  # as ImageNet-C averages
            groups[OVERALL] = [cell for cell in groups[OVERALL] if family(cell) in STANDARD]
        return groups

    def means(self, *models: str) -> dict[Cell, list[Cell]]:
        """The groups that are figures of their own, which a single condition isn't."""
        return {} if self.description.condition else self.groups(*models)

    def shared_cells(self, *models: str) -> list[Cell]:
        return [c for c in self.models[models[0]] if all(c in self.models[m] for m in models)]

    def table(self, model: str, cells: Sequence[Cell]) -> pd.DataFrame:
        """The model's results, with a row for each image and a column for each of these cells."""
        return pd.DataFrame(self.array(model, cells), self.images(model))

    def array(self, model: str, cells: Sequence[Cell]) -> NDArray[np.float64]:
        return np.column_stack([self.models[model][cell].to_numpy() for cell in cells])

    def mean(self, model: str, cells: Sequence[Cell]) -> pd.Series:
        return pd.Series(self.array(model, cells).mean(axis=1), self.images(model))


def family(cell: Cell) -> str:
    return cell.condition.partition("/")[0]


def gridded(entry: MeasurementEntry, records: Records) -> Grid:
    order = pd.Index(records.images(entry).distinct[unscored(entry) :], name="image")
    found = {m: _cells(entry, records.by_file(entry, m), order) for m in records.models}
    return Grid(entry, {model: cells for model, cells in found.items() if cells})


def _cells(
    entry: MeasurementEntry, parts: Iterable[pd.DataFrame], order: pd.Index
) -> dict[Cell, pd.Series]:
    """One model's results, on the images that every source has finished."""
    right: dict[Cell, NDArray[np.float64]] = defaultdict(lambda: np.full(len(order), np.nan))
    done: dict[str, list[str]] = defaultdict(list)
    for rows in parts:
        rows = scored(rows).assign(place=order.get_indexer(rows.image))
        rows = rows[rows.place >= 0]
        cells = rows[[*Cell._fields, "place", "correct"]].groupby(
            list(Cell._fields), dropna=False, sort=False
        )
        for (source, condition, eps), its in cells:
            right[Cell(source, condition, None if np.isnan(eps) else eps)][its.place] = its.correct
        for source in rows.source[:1]:
            done[source] += list(complete(entry, rows))
    images = min((finished(order, pd.Index(its)) for its in done.values()), key=len, default=())
    count = len(images)
    return {
        cell: pd.Series(its[:count], images, copy=False) for cell, its in right.items() if count
    }


def unscored(entry: MeasurementEntry) -> int:
    """How many of the run's first images were set aside for fitting."""
    return entry.fitted_on if entry.settings.get("held_out") else 0


def grid_rows(grid: Grid, clean: Curve | None) -> Iterator[Row]:
    for model, results in grid.models.items():
        was_right = clean.was_right(model, grid.images(model)) if clean else None
        values = [(c, v) for c, right in results.items() for v in accuracy_values(right, was_right)]
        for group, cells in grid.means(model).items():
            mean = grid.mean(model, cells)
            values.append((group, share("mean_accuracy", mean)))
            values.append((group, share("mean_error", 1 - mean)))
        if clean:
            before = clean.models[model].right[0.0].reindex(grid.images(model))
            values.append((grid.overall, share("clean_error", 1 - before)))
        yield from (row(grid.description, model, value, **cell._asdict()) for cell, value in values)


def hit_rows(grid: Grid, records: Records) -> Iterator[Row]:
    for model in grid.models:
        for (source, eps), rows in records.of(grid.description, model).groupby(
            ["source", "eps"], sort=False
        ):
            hits = rows.hit[rows.image.isin(grid.images(model))].dropna()
            yield row(grid.description, model, share("hit_rate", hits), eps, source=source)


def transfer_curve(grid: Grid, clean: Curve, records: Records) -> Curve:
    """Treat transfer as one attack, which breaks an image if any source's example does."""
    models = {}
    for model, results in grid.models.items():
        at = {
            r: grid.table(model, [p for p in results if p.eps == r]) for r in grid.description.radii
        }
        right = pd.DataFrame({radius: table.min(axis=1) for radius, table in at.items()})
        was_right = clean.was_right(model, right.index)
        least = (right.eq(0) * right.columns).where(right.eq(0)).min(axis=1)
        breaks = least.where(was_right).fillna(np.inf).to_frame(grid.description.study)
        # Models are ranked only if they met the same sources, each with or without its own.
        met = {f"transfer from {cell.source}" for cell in results}
        met.add(f"transfer, white-box: {any(cell.source == model for cell in results)}")
        scores = Scores(right, breaks, right.isna().any(axis=1), None, frozenset(met))
        if grid.description.target or clean.models[model].selection is not None:
            scores = _with_draws_and_hits(
                scores, records.of(grid.description, model), grid.description
            )
        models[model] = scores
    return Curve(grid.description, models)


def _with_draws_and_hits(
    scores: Scores, rows: pd.DataFrame, description: MeasurementEntry
) -> Scores:
    """Keep the strongest source's example: by other draws on a random model, or else by a hit."""
    random = rows.selection_score.notna().any()
    ranked = scored(rows).sort_values(["selection_score", "hit"], ascending=[True, False])
    chosen = ranked.drop_duplicates(["image", "eps"]).pivot(index="image", columns="eps")
    chosen = chosen.loc[scores.right.index]
    scores = replace(scores, hit=chosen["hit"] if description.target else None)
    if random:
        return replace(scores, right=chosen["correct"], selection=chosen["selection_score"])
    return scores
