"""A run's ViTs, Mixers and CNNs, and the comparison of one family's mean with another's."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.crossed import Side, capped, crossed_test
from brittle.analysis.curves import Curve
from brittle.analysis.grids import Cell, Grid
from brittle.core.aliases import ALIASES, ONLY_IN_TABLE_1
from brittle.paper.hypotheses import POINTS, Comparison

FAMILIES = {"vit": "ViT", "mixer": "Mixer", "cnn": "CNN"}
TABLE_1_ONLY = {ALIASES[name].source for name in ONLY_IN_TABLE_1}
ByImage = Mapping[str, pd.Series]  # each model's value for each image; higher is more robust


class Families:
    """What one run found in some studies. With no run, every family is empty."""

    def __init__(self, run: Analysis | None, studies: Sequence[str] = ()) -> None:
        self.run, self.studies = run, studies
        self.curves: list[Curve] = [c for c in run.attacks if self._ours(c)] if run else []
        self.grids: list[Grid] = [g for g in run.grids if self._ours(g)] if run else []
        self.members: dict[str, list[str]] = {family: [] for family in FAMILIES}
        for name, model in run.manifest.models.items() if run else ():
            counts = run and name not in run.groups.copies and model.origin not in TABLE_1_ONLY
            if counts and model.family:
                self.members[model.family].append(name)
        self.by_source = cache(self._by_source)

    def _ours(self, result: Curve | Grid) -> bool:
        return result.description.study in self.studies

    def models(self, *families: str) -> list[str]:
        return [model for family in dict.fromkeys(families) for model in self.members[family]]

    def side(self, family: str, values: ByImage) -> Side:
        return {(model,): values[model] for model in self.members[family] if model in values}

    def means(self, over: Cell) -> ByImage:
        """Each image's mean accuracy over those cells of the grid that this one stands for."""
        return {
            model: grid.mean(model, cells)
            for grid in self.grids[:1]
            for model in grid.models
            if (cells := grid.groups(model).get(over))
        }

    def _by_source(self, target: str) -> ByImage:
        """Each image's mean accuracy on the examples that each other model made."""
        found = {}
        for grid in (grid for grid in self.grids[:1] if target in grid.models):
            for source in (model for model in grid.models if model != target):
                if cells := [cell for cell in grid.models[target] if cell.source == source]:
                    found[source] = grid.mean(target, cells)
        return found

    def compare(
        self, measure: str, ours: Side, theirs: Side, models: Sequence[str], unit: str = POINTS
    ) -> list[Comparison]:
        """Test that our mean exceeds theirs, on the images that all these models get right."""
        if not (self.run and ours and theirs):
            return []
        if self.run.has_clean and models:
            clean = pd.concat([self.run.clean.models[m].right[0.0] for m in models], axis=1)
            kept = clean.index[(clean == 1).all(axis=1)]
            ours, theirs = ({k: v.reindex(kept) for k, v in s.items()} for s in (ours, theirs))
        if unit != POINTS:
            ours, theirs = capped(ours, theirs)
        groups = self.run.groups
        if not (result := crossed_test(ours, theirs, groups.members.values())):
            return []
        involved = {model for key in (*ours, *theirs) for model in key}
        of_groups = not {groups.group_of[model] for model in involved} & groups.alone.keys()
        return [Comparison(measure, result, unit, of_groups)]

    def missing(self, families: Sequence[str]) -> Iterator[str]:
        """Yield what keeps this run from deciding a part that is about these families."""
        results: list[Curve | Grid] = [*self.curves, *self.grids]
        if not results:
            yield f"it needs the study {' or '.join(self.studies)}"
        if not self.run:
            return
        yield from (f"it needs a {FAMILIES[f]}" for f in families if not self.members[f])
        if results and self.run.manifest.data.kind == "sample":
            yield "it needs other images than the built-in sample"
        models = self.models(*families)
        for model in models:
            # The paper's protocol withholds no figure, but a claim needs more than the figure.
            attacks = [result.description for result in results]
            attacks += [
                worst.description
                for worst in self.run.worst_cases
                if any(result.description.norm == worst.description.norm for result in results)
            ]
            failures = (f for each in attacks for f in self.run.trust.causes(each, [model], model))
            for question in dict.fromkeys(failure.check.question for failure in failures):
                yield f'{model} failed the check "{question}"'
            if missed := [
                result.description.title for result in results if model not in result.models
            ]:
                yield f"{model} has no results for {', '.join(missed)}"
        for grid in self.grids:
            if len({frozenset(grid.models[m]) for m in models if m in grid.models}) > 1:
                yield f"in {grid.description.title}, the models didn't all meet the same sources"
