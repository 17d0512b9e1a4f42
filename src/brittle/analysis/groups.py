"""Groups of models, and their members' results folded into one for each group."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from brittle.analysis import summary
from brittle.analysis.curves import Curve, Scores
from brittle.analysis.grids import Cell, Grid, grid_rows
from brittle.analysis.statistics import level
from brittle.store.manifest import Manifest, Note
from brittle.store.merging import probes_differ

KEYS = ["study", "model", "source", "condition", "norm", "eps", "metric"]
OF_PAIRS = ("cosine_similarity", "classes_won")
# The metrics that end at 1.
SHARES = "accuracy|error|fooled|share|survival|hit_rate|agreement|ece|fall|proved|open|unbroken"


class Groups:
    """The members of each group. A model that is in none stands as a group of one."""

    def __init__(self, manifest: Manifest, clean: pd.DataFrame) -> None:
        self.named = {model.group for model in manifest.models.values()} - {""}
        self.members: dict[str, list[str]] = {}
        self.group_of: dict[str, str] = {}
        self.copies: dict[str, str] = {}  # of an earlier member, which would shrink the spread
        answers = clean.groupby("model").prediction.agg(list)
        for name, model in manifest.models.items():
            group = model.group or (f"{name} (alone)" if name in self.named else name)
            for other in (members := self.members.setdefault(group, [])):
                before = manifest.models[other]
                alike = before.fingerprint == model.fingerprint
                alike = alike and not probes_differ(before.probe, model.probe)
                if alike and answers.get(other) == answers.get(name):
                    self.copies[name] = other
            if name not in self.copies:
                members.append(name)
            self.group_of[name] = group

    @property
    def alone(self) -> dict[str, str]:
        """What to say of each group of one."""
        text = "{} is a group of one, which supports no claim about its kind"
        return {name: text.format(name) for name, its in self.members.items() if len(its) == 1}

    def notes(self) -> Iterator[Note]:
        for copy, first in self.copies.items():
            yield Note(text=f"It is identical to {first}, so its group counts it once.", model=copy)
        if self.named:
            for text in self.alone.values():
                yield Note(text=f"{text}. Give it more seeds, or go by the tests between models.")

    def _whole(self, models: Iterable[str]) -> dict[str, list[str]]:
        """The groups with all their members among these. A mean over only some could mislead."""
        return {name: its for name, its in self.members.items() if set(its) <= set(models)}

    def fold_curve(self, curve: Curve) -> Curve:
        """Average each image's results over each group whose members all met the same attacks."""
        models = {}
        for group, members in self._whole(curve.models).items():
            scores = [curve.models[member] for member in members]
            if len({its.studies for its in scores}) == 1:
                models[group] = _mean_scores(scores)
        return Curve(curve.description, models)

    def cells_behind(self, grid: Grid, model: str) -> dict[Cell, list[Cell]]:
        """The model's cells, by the group that made their examples, without those made on it."""
        cells = defaultdict(list)
        for cell in grid.models[model]:
            if not cell.made_on(model) and cell.made_by not in self.copies:
                source = cell.source.replace(cell.made_by, self._group(cell.made_by), 1)
                cells[cell._replace(source=source)].append(cell)
        return dict(cells)

    def _group(self, source: str) -> str:
        return self.group_of.get(source, source)

    def _by_source_group(self, grid: Grid, model: str) -> dict[Cell, pd.Series]:
        return {cell: grid.mean(model, its) for cell, its in self.cells_behind(grid, model).items()}

    def fold_grid(self, grid: Grid) -> Grid:
        models = {}
        for group, members in self._whole(grid.models).items():
            each = [self._by_source_group(grid, member) for member in members]
            if cells := [cell for cell in each[0] if all(cell in its for its in each)]:
                models[group] = {cell: _mean([its[cell] for its in each]) for cell in cells}
        return Grid(grid.description, models)

    def points(self, values: pd.DataFrame, grids: Sequence[Grid], clean: Curve) -> pd.DataFrame:
        """The members' summary rows, with each one's group as `model` and itself as `member`."""
        sourced = [grid for grid in grids if grid.type.has_sources]
        kept = ~values.study.isin([grid.description.study for grid in sourced])
        values = values[kept & ~values.metric.isin(OF_PAIRS) & ~values.model.isin(self.copies)]
        tables = [values.assign(member=values.model, model=values.model.map(self.group_of))]
        for grid in sourced:
            for member in (model for model in grid.models if model not in self.copies):
                # Under its group's name, so that its mean leaves out that group's examples.
                group = self.group_of[member]
                if cells := self._by_source_group(grid, member):
                    its_clean = replace(clean, models={group: clean.models[member]})
                    rows = grid_rows(Grid(grid.description, {group: cells}), its_clean)
                    tables.append(pd.DataFrame(rows, columns=summary.COLUMNS).assign(member=member))
        return pd.concat(tables, ignore_index=True)

    def pooled(self, points: pd.DataFrame, keys: Sequence[str] = KEYS) -> pd.DataFrame:
        """Each group's mean and deviation, with an interval for both its seeds and the images.

        The half-widths are joined in quadrature: the members' own, and Student's over the members.
        """
        points = points.assign(
            below=points.value - points.low,
            above=points.high - points.value,
            known=points.value.notna(),
        )
        table = (
            points.groupby(list(keys), dropna=False, sort=False)
            .agg(
                value=("value", "mean"),
                deviation=("value", "std"),
                below=("below", "mean"),
                above=("above", "mean"),
                n=("n", "min"),
                known=("known", "all"),
                members=("value", "size"),
            )
            .reset_index()
        )
        table = table[table.members == table.model.map(lambda name: len(self.members[name]))]
        student = stats.t.isf(level() / 2, table.members - 1) / np.sqrt(table.members)
        spread = (student * table.deviation).fillna(0)
        top = np.where(table.metric.str.contains(SHARES), 1, np.inf)
        least = np.where(table.metric == "fall", -1, 0)
        return table.assign(
            value=table.value.where(table.known),
            low=np.fmax((table.value - np.hypot(table.below, spread)).where(table.known), least),
            high=np.fmin((table.value + np.hypot(table.above, spread)).where(table.known), top),
        ).drop(columns=["below", "above", "known"])


def deviation_in(row: Any) -> float:
    """The standard deviation over the members behind a summary row. A model's row has NaN."""
    return float(getattr(row, "deviation", np.nan))


def _mean_scores(scores: Sequence[Scores]) -> Scores:
    radii = [radius for radius in scores[0].right if all(radius in its.right for its in scores)]
    right = pd.DataFrame({r: _mean([its.right[r] for its in scores]) for r in radii})
    distances = [its.distance for its in scores if its.distance is not None]
    distance = _mean(distances) if len(distances) == len(scores) else None
    failed = _mean([its.numerical_failure for its in scores]) > 0
    return Scores(right, pd.DataFrame(index=right.index), failed, distance, scores[0].studies)


def _mean(each: Sequence[pd.Series]) -> pd.Series:
    """Average over the images that they share, which are the shortest one's."""
    images = min((series.index for series in each), key=len)
    return pd.Series(np.mean([series.to_numpy(float)[: len(images)] for series in each], 0), images)
