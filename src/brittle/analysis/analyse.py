"""Reads a run and computes all that its reports show."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, get_args

import pandas as pd

from brittle.analysis import convergence, notes, summary, withholding
from brittle.analysis.calibration import Calibration, calibration, pooled_calibration
from brittle.analysis.classes import class_rows, image_classes, output_names
from brittle.analysis.comparisons import COLUMNS, Doubts, compare_models
from brittle.analysis.curves import (
    Curve,
    measured,
    rows_of,
    with_draws,
    without_failed_attacks,
    worst_cases,
)
from brittle.analysis.duplicates import asked_for
from brittle.analysis.exports import agreement_rows, answers_of_exports
from brittle.analysis.grids import Grid, grid_rows, gridded, hit_rows, transfer_curve
from brittle.analysis.group_comparisons import compare_groups
from brittle.analysis.groups import Groups
from brittle.analysis.looks import at_its_look
from brittle.analysis.mce import mce_rows
from brittle.analysis.proofs import proof_curve, proof_rows, without_upper_bounds
from brittle.analysis.queries import query_rows
from brittle.analysis.records import Records
from brittle.analysis.shifts import fall_rows
from brittle.analysis.slicing import Slicing
from brittle.analysis.spectra import spectra_of
from brittle.analysis.trust import Result, Trust, unchecked
from brittle.analysis.union import unions
from brittle.core.errors import BrittleError
from brittle.core.records import RELEASED, AttackKind, GridKind
from brittle.store.manifest import Manifest, MeasurementEntry, Note
from brittle.store.perturbations import stored_universal
from brittle.store.run import RunStore


def analyse(store: RunStore, withhold: bool = True, by: Sequence[str] = ()) -> "Analysis":
    """Read a run, and slice it `by` other columns than its command did, if any are given.

    Without `withhold` it keeps every figure, and the caller must ask its `trust`.
    """
    if (manifest := store.manifest()) is None:
        raise BrittleError(f"{store.name} has no run.json, so it is not a run folder.")
    store.check_image_list()
    return Analysis(store, manifest.model_copy(update={"by": list(by or manifest.by)}), withhold)


class Analysis:
    """A run's records by study, and the summary, notes and paired tests computed from them."""

    def __init__(self, store: RunStore, manifest: Manifest, withhold: bool = True) -> None:
        self.store, self.duplicates = store, asked_for(store, manifest.measurements["clean"])
        self.has_clean, self.images = manifest.data.kind != RELEASED, self.duplicates.distinct
        self.records = records = Records(store, manifest, self.duplicates)
        counted = {k: records.images(e).recounted(e) for k, e in manifest.measurements.items()}
        self.manifest = manifest = manifest.model_copy(update={"measurements": counted})
        images = pd.Index(self.images, name="image")
        self.universal = stored_universal(store)

        def entries(*kinds: Any) -> list[MeasurementEntry]:
            return [entry for entry in manifest.measurements.values() if entry.kind in kinds]

        self.clean = clean = measured(entries("clean")[0], records, images)
        if not clean.models or set(records.models) - set(clean.models):
            raise BrittleError(
                f"{store.name} lacks clean results. Run its command again to get them."
            )
        curves = [measured(entry, records, images) for entry in entries(*get_args(AttackKind))]
        draws = {name: model.draws for name, model in manifest.models.items()}
        self.attacks = [
            with_draws(without_failed_attacks(c, clean), draws) for c in curves if c.models
        ]
        grids = (gridded(entry, records) for entry in entries(*get_args(GridKind)))
        self.grids = [grid for grid in grids if grid.models]
        self.spectra = [spectra_of(entry, records, images) for entry in entries("spectrum")]
        transfers = [
            transfer_curve(grid, clean, records) for grid in self.grids if grid.type.in_worst_case
        ]
        # All that the worst cases are taken over.
        self.all_attacks = [c for c in self.attacks + transfers if not c.description.is_control]
        self.worst_cases = worst_cases(clean, self.all_attacks)
        self.unions = unions(self.worst_cases)
        proofs = (proof_curve(each, records, clean, self.all_attacks) for each in entries("proof"))
        self.proofs = [curve for curve in proofs if curve.models]
        self.norms = {result.description.norm for result in self.attacks + self.grids} - {""}

        self.classes = image_classes(records.clean, store, manifest)  # each image's, by name
        self.output_names = output_names(records.clean, store, manifest, self.classes)
        self.exports = answers_of_exports(manifest, records.clean, self.output_names)
        self.slicing = Slicing(store.columns().reindex(images), self.classes, manifest)
        self.groups = Groups(manifest, records.clean)
        self.members = {name: [name] for name in manifest.models}  # of each thing compared
        self.whole = self  # a view of it may have fewer images
        self.by_model, self.points = self, pd.DataFrame(columns=summary.COLUMNS)
        self._results: list[Result] = [*self.curves, *self.proofs, *self.grids, *self.spectra]
        self.trust = trust = Trust(manifest, records, self._results)
        if withhold:
            self.clean = withholding.fit_curve(clean, trust)
            self.attacks, self.worst_cases, self.unions = (
                [withholding.fit_curve(curve, trust) for curve in curves]
                for curves in (self.attacks, self.worst_cases, self.unions)
            )
            self.proofs = [
                without_upper_bounds(withholding.fit_curve(curve, trust), self.worst_cases)
                for curve in self.proofs
            ]
            self.grids = [withholding.fit_grid(grid, trust) for grid in self.grids]
            self.spectra = [withholding.fit_spectra(each, trust) for each in self.spectra]
        self.summary = self._summary()
        self.notes = [*withholding.withheld_notes(self._results, trust), *self._notes()]

    @property
    def curves(self) -> list[Curve]:
        curves = [self.clean, *self.attacks, *self.worst_cases, *self.unions]
        return [curve for curve in curves if curve.models and self.has_clean]

    @property
    def look(self) -> int:
        """The number of the look that these results are, or 0 if the run has had none."""
        return max(1, len(looks.images)) if (looks := self.manifest.looks) else 0

    @property
    def of_groups(self) -> bool:
        return self.by_model is not self

    @property
    def noun(self) -> str:
        return "group" if self.of_groups else "model"

    @property
    def accuracy(self) -> str:
        """The word for accuracy. With no labels, it is agreement with the clean prediction."""
        return "accuracy" if self.manifest.data.labelled else "agreement"

    @cached_property
    def calibrations(self) -> list[tuple[Curve | Grid, str, Calibration]]:
        """Each model's calibration on the clean images, and under the conditions met in use."""
        found: list[tuple[Curve | Grid, str, Calibration | None]] = []
        clean = self.records.clean
        for model, scores in self.clean.models.items() if self.has_clean else ():
            confidence = clean[clean.model == model].set_index("image").confidence
            answers = scores.right.assign(confidence=confidence).to_numpy(float)
            found.append((self.clean, model, calibration(*answers.T)))
        for grid in (grid for grid in self.grids if grid.type.lists_failures):
            for model in (m for m in grid.models if not self.trust.causes(grid.description, [m])):
                conditions = [cell.condition for cell in grid.groups(model)[grid.overall]]
                parts = self.records.by_file(grid.description, model)
                found.append(
                    (grid, model, pooled_calibration(parts, grid.images(model), conditions))
                )
        labelled = self.manifest.data.labelled
        return [(result, model, its) for result, model, its in found if its and labelled]

    @property
    def counts(self) -> set[int]:
        """The numbers of images behind the figures that the scorecard sets side by side."""
        grids = [grid for grid in self.grids if not grid.is_apart]
        results: list[Curve | Grid] = [self.clean, *self.attacks, *self.proofs, *grids]
        return {count for result in results for count in result.counts.values()}

    @cached_property
    def headline(self) -> "Analysis":
        """The same run on the images that every model has finished in every study."""
        shared = min(self.counts)

        def count(result: Curve | Grid, _model: str) -> int:
            is_apart = isinstance(result, Grid) and result.is_apart
            return min(result.counts.values()) if is_apart else shared

        return self._on_first(count)

    def _on_first(self, count: Callable[[Curve | Grid, str], int]) -> "Analysis":
        """The same run with each result of each model cut to its first `count` images."""

        def counts(result: Curve | Grid) -> dict[str, int]:
            return {model: count(result, model) for model in result.models}

        results: list[Curve | Grid] = [*self.curves, *self.proofs, *self.grids]
        if all(counts(result) == result.counts for result in results):
            return self
        view = self._copy()
        view.by_model, view.clean = view, self.clean.first(counts(self.clean))
        view.attacks, view.worst_cases, view.unions, view.proofs = (
            [curve.first(counts(curve)) for curve in curves]
            for curves in (self.attacks, self.worst_cases, self.unions, self.proofs)
        )
        view.grids = [grid.first(counts(grid)) for grid in self.grids]
        view.summary = view._summary()
        return view

    def _copy(self) -> "Analysis":
        view = copy(self)
        for cached in ("paired_tests", "by_group", "headline", "calibrations"):
            vars(view).pop(cached, None)
        return view

    @cached_property
    @at_its_look
    def by_group(self) -> "Analysis":
        """The same run with each group in place of its members, or itself if it has no groups."""
        if self.of_groups or not (groups := self.groups).named:
            return self

        def in_common(result: Curve | Grid, model: str) -> int:
            members = {model, *groups.members[groups.group_of[model]]}
            return min(count for name, count in result.counts.items() if name in members)

        each = self._on_first(in_common)
        view = each._copy()
        view.members, view.clean = groups.members, groups.fold_curve(each.clean)
        view.attacks, view.worst_cases, view.unions, view.proofs = (
            [folded for curve in curves if (folded := groups.fold_curve(curve)).models]
            for curves in (each.attacks, each.worst_cases, each.unions, each.proofs)
        )
        view.grids = [grid for grid in map(groups.fold_grid, each.grids) if grid.models]
        view.spectra = [spectra.joined(groups.members) for spectra in self.spectra]
        view.points = groups.points(each.summary, each.grids, each.clean)
        view.summary = groups.pooled(view.points)
        return view

    @cached_property
    @at_its_look
    def paired_tests(self) -> pd.DataFrame:
        doubts = Doubts(can_rank=self.manifest.data.kind != "sample")
        margin = self.manifest.looks.margin if self.manifest.looks else 0
        if not self.of_groups:
            return compare_models(self.curves, self.grids, doubts, margin)
        doubts = doubts._replace(alone=self.groups.alone)
        each = self.by_model
        return compare_groups(self.groups, each.curves, each.grids, doubts, margin)

    @property
    def comparisons(self) -> pd.DataFrame:
        return self.paired_tests[COLUMNS]

    @property
    def group_comparisons(self) -> pd.DataFrame:
        return self.by_group.comparisons if self.groups.named else pd.DataFrame(columns=COLUMNS)

    def is_smoothed(self, name: str) -> bool:
        """Whether this model, or any member of this group, is a vote under noise."""
        return any(self.manifest.models[member].smoothing for member in self.members[name])

    def withheld(self, result: Result) -> dict[str, str]:
        """For each model or group whose figures in this result are withheld, a text on why."""
        found = {}
        for name, members in self.members.items():
            if failures := self.trust.causes(result.description, members):
                causes = (f"{f.model}: {f.cause}" if f.model != name else f.cause for f in failures)
                found[name] = " ".join(dict.fromkeys(causes))
        return found

    def values(self, result: Result, metric: str) -> pd.DataFrame:
        return rows_of(self.summary[self.summary.metric == metric], result.description)

    def member_values(self, result: Result, metric: str) -> pd.DataFrame:
        """The values that each group's mean is taken over. Single models have none."""
        return rows_of(self.points[self.points.metric == metric], result.description)

    def tests(self, result: Result, metric: str) -> pd.DataFrame:
        return rows_of(self.paired_tests[self.paired_tests.metric == metric], result.description)

    @at_its_look
    def _summary(self) -> pd.DataFrame:
        values = pd.DataFrame(self._rows(), columns=summary.COLUMNS)
        return withholding.fit_summary(values, self._results, self.trust)

    def _rows(self) -> Iterator[summary.Row]:
        records = self.records
        for curve in self.curves:
            yield from summary.curve_rows(curve, self.clean)
            yield from summary.png_rows(curve, records)
            if curve.description.counted:
                yield from query_rows(curve, self.clean, records)
            yield from convergence.effort_rows(curve, records)
            if curve.description.kind == "classwise":
                yield from class_rows(curve, self.classes)
        for curve in self.proofs:
            yield from proof_rows(curve)
        for grid in self.grids:
            is_paired = self.has_clean and not grid.is_shifted
            yield from grid_rows(grid, self.clean if is_paired else None)
            if grid.is_shifted:
                yield from fall_rows(grid, self.clean, records.clean)
            if grid.description.target:
                yield from hit_rows(grid, records)
            if grid.description.kind == "corruptions":
                yield from mce_rows(grid, self.manifest)
        for spectra in self.spectra:
            yield from spectra.rows()
        yield from agreement_rows(self.exports, self.clean)
        for result, model, found in self.calibrations:
            of = result.description
            yield from (summary.row(of, model, its, None, of.condition) for its in found.values())

    def _notes(self) -> Iterator[Note]:
        texts = [
            *notes.data_notes(self.manifest, len(self.images)),
            *notes.unequal_images(self.counts),
            *notes.unequal_draws(self.manifest, self.attacks),
            *unchecked(self.attacks),
        ]
        for entry in self.manifest.measurements.values():
            if entry.kind not in get_args(GridKind):  # a grid's stand in its own section
                texts += entry.notes
        done = {spectra.description.key: spectra.done for spectra in self.spectra}
        done |= {c.description.key: c.counts for c in (self.clean, *self.attacks, *self.proofs)}
        for grid in self.grids:
            done[grid.description.key] = grid.counts
            if grid.is_shifted:
                yield from notes.shift_notes(grid, self.records, self.duplicates)
            on_grid = notes.grid_notes(grid, self.manifest, self.summary)
            yield from (Note(text=text, study=grid.description.key) for text in on_grid)
        for worst in self.worst_cases:
            yield from convergence.weak_attacks(worst, self.all_attacks, self.manifest)
            if worst.description.norm not in self.manifest.auto_eps and not self.withheld(worst):
                texts += convergence.uninformative_radii(worst, self.clean)
        yield from (Note(text=text) for text in texts)
        yield from notes.unreadable(self.manifest)
        yield from self.duplicates.notes()
        yield from notes.class_notes(self.summary)
        yield from self.manifest.data.notes
        yield from self.groups.notes()
        for name, model in self.manifest.models.items():
            yield from model.notes
            if model.preprocessing_cost:
                yield Note(text=model.preprocessing_cost, model=name)
            yield from notes.model_notes(name, self.manifest, done, self.records)
