"""Finds the points that a rule is about, each of which is one accuracy of one model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from brittle.analysis.analyse import Analysis, analyse
from brittle.analysis.curves import Curve, attacks_at
from brittle.analysis.gate.checks import MissingResults
from brittle.analysis.gate.rules import Rule
from brittle.analysis.grids import Cell, Grid, family
from brittle.analysis.union import threats_of
from brittle.core.errors import BrittleError, did_you_mean, some_of
from brittle.core.radii import format_radius, parse_radii
from brittle.core.records import CERTIFY, SHIFTS, TRANSFORMS, UNION, Description
from brittle.distortions.alexnet import ALEXNET_ERRORS
from brittle.store.files import DiskFiles
from brittle.store.run import ImageEntry, RunStore


@dataclass(frozen=True)
class Run:
    folder: Path
    analysis: Analysis

    @property
    def names(self) -> list[str]:
        """The names of the models and their groups."""
        return [*self.analysis.manifest.models, *sorted(self.analysis.groups.named)]

    def models(self, named: Sequence[str]) -> list[str]:
        """The named models and the members of the named groups, or else all."""
        entries = self.analysis.manifest.models.items()
        return [m for m, entry in entries if not named or m in named or entry.group in named]

    @property
    def images(self) -> list[ImageEntry]:
        """The run's own images that the analysis counts."""
        return self.images_in(self.analysis.clean.description)

    def images_in(self, description: Description) -> list[ImageEntry]:
        images = self.analysis.records.images(description)
        return list(compress(images.entries, images.is_first))

    def named(self, study: str) -> dict[str, Grid]:
        """The transforms, or the shifted test sets, by their names."""
        grids = (grid for grid in self.analysis.grids if grid.description.study == study)
        return {grid.description.condition: grid for grid in grids}

    @property
    def corruptions(self) -> Grid | None:
        return next((g for g in self.analysis.grids if g.description.kind == "corruptions"), None)

    def images_of(self, class_name: str) -> pd.Index:
        """The images of a class, which is named as in the data or else as in the report."""
        labels = pd.Series({entry.image: entry.label for entry in self.images}).dropna()
        if labels.empty:
            raise MissingResults(f"The images of {self.folder} have no labels, so no classes.")
        shown = self.analysis.classes
        for names in (labels, shown):
            if (members := names == class_name).any():
                return names.index[members]
        hint = did_you_mean(class_name, {*labels, *shown.dropna()})
        raise MissingResults(f"{self.folder} has no image of the class {class_name!r}.{hint}")


def open_run(folder: Path) -> Run:
    # A rule may allow a withheld figure, so each one asks for itself.
    analysis = analyse(RunStore(DiskFiles(folder), str(folder)), withhold=False)
    if any(note.gap == "unfinished" for note in analysis.notes):
        raise MissingResults(f"{folder} is unfinished. Run its command again first.")
    return Run(folder, analysis)


@dataclass(frozen=True, eq=False)
class Point:
    model: str
    description: Description
    right: pd.Series  # for each image, from 0 for wrong to 1 for right, or NaN for no result
    radius: float | None = None
    corruption: str | None = None
    class_name: str | None = None
    slice: str | None = None
    threats: tuple["Point", ...] = ()  # the worst cases that it is the union of

    def __str__(self) -> str:
        what = "clean" if self.description.study == "clean" else self.description.heading
        if self.radius is not None:
            what += f" {format_radius(self.radius, self.description.norm)}"
        in_class = self.class_name and f"class {self.class_name}"
        return ", ".join(filter(None, [self.model, what, self.corruption, in_class, self.slice]))

    @property
    def worst_cases(self) -> tuple["Point", ...]:
        """The accuracies under attack that it rests on."""
        return self.threats if self.radius is None or self.is_proved else (self,)

    @property
    def is_proved(self) -> bool:
        """Whether it is a proved share, and so a lower bound on an accuracy."""
        return self.description.study == CERTIFY

    def of_class(self, name: str, images: pd.Index) -> "Point":
        right = self.right[self.right.index.isin(images)]
        threats = tuple(threat.of_class(name, images) for threat in self.threats)
        return replace(self, right=right, class_name=name, threats=threats)

    def under(self, curve: Curve) -> "Point":
        """The same model, radius and class under another attack."""
        return replace(
            self, description=curve.description, right=curve.models[self.model].right[self.radius]
        )


def select(run: Run, rule: Rule, studies: Sequence[str]) -> list[Point]:
    """The points of these studies, narrowed as the rule asks."""
    points: list[Point] = []
    for study in studies:
        for model in run.models(rule.model):
            if study in (TRANSFORMS, SHIFTS):
                names = [name] if (name := rule.transform or rule.shift) else run.named(study)
                points += [named_point(run, model, study, name) for name in names or [""]]
            elif study == "clean":
                points.append(clean_point(run, model))
            elif study == "corruptions" and _names_a_transform(run, rule):
                points.append(named_point(run, model, TRANSFORMS, rule.corruption or ""))
            elif study == "corruptions":
                points.append(corruption_point(run, model, rule.corruption))
            elif study == UNION:
                points.append(union_point(run, model))
            else:
                points += _points_at_radii(run, model, rule, study)
    if not rule.class_name:
        return points
    members = run.images_of(rule.class_name)
    points = [point.of_class(rule.class_name, members) for point in points]
    for point in points:
        if point.right.empty:
            raise MissingResults(f"{point}: no image of this class has a result.")
    return points


def _names_a_transform(run: Run, rule: Rule) -> bool:
    """Whether --corruption names one of the user's own. An unknown name is refused."""
    own, name = run.named(TRANSFORMS), rule.corruption
    if name and name not in (*own, *ALEXNET_ERRORS):
        hint = did_you_mean(name, [*own, *ALEXNET_ERRORS])
        raise BrittleError(f"There is no corruption {name!r}.{hint}")
    cells = run.corruptions.cells if run.corruptions else []
    return name in own and name not in map(family, cells)


def in_slice(point: Point, run: Run, written: str | None) -> Point:
    """Narrow the point to a slice of the run that is written as COLUMN=VALUE, if one is given."""
    if written is None:
        return point
    column, _, value = written.partition("=")
    try:
        by, slices = run.analysis.slicing.cut(column)
    except BrittleError as error:
        raise MissingResults(f"In {run.folder}: {error}") from None
    if (value := value.strip()) not in (names := list(slices.cat.categories)):
        raise MissingResults(
            f"{run.folder} has no slice {by}={value}. Those of {by} are: {some_of(names, 20)}."
        )
    narrowed = point.right[point.right.index.isin(slices.index[slices == value])]
    if narrowed.empty:
        raise MissingResults(f"{point}: no image of the slice {by}={value} has a result.")
    return replace(point, right=narrowed, slice=f"{by}={value}")


def named_point(run: Run, model: str, study: str, name: str) -> Point:
    """The model's accuracy under one transform, or on one shifted test set."""
    grids, kind = run.named(study), study.removesuffix("s")
    if name not in grids or model not in grids[name].models:
        what = f"the {kind} {name}" if name else f"any {kind}"
        raise MissingResults(
            f"{model} has no results for {what} in {run.folder}.{did_you_mean(name, grids)} "
            f"Add it with brittle compare --{kind}."
        )
    return Point(model, grids[name].description, grids[name].models[model][grids[name].overall])


def clean_point(run: Run, model: str) -> Point:
    clean = run.analysis.clean
    if not run.analysis.has_clean:
        raise MissingResults(f"{run.folder} is a run on ImageNet-C, which has no clean images.")
    return Point(model, clean.description, clean.models[model].right[0.0])


def corruption_cells(run: Run, model: str, name: str | None) -> tuple[Grid, list[Cell]]:
    """The conditions behind one corruption's mean, or else behind the overall one."""
    grid, group = run.corruptions, Cell(condition=name or "")
    if grid is None or model not in grid.models or group not in grid.groups(model):
        met = f"hasn't met the corruption {name}" if name else "has met no corruptions"
        raise MissingResults(f"{model} {met} in {run.folder}. See --study corruptions.")
    return grid, grid.groups(model)[group]


def corruption_point(run: Run, model: str, name: str | None) -> Point:
    grid, cells = corruption_cells(run, model, name)
    return Point(model, grid.description, grid.mean(model, cells), corruption=name)


def union_point(run: Run, model: str) -> Point:
    union = next((union for union in run.analysis.unions if model in union.models), None)
    if union is None:
        raise MissingResults(
            f"{model} has no union in {run.folder}. That takes two threats or more, and the model "
            "must have met them all."
        )
    threats = tuple(
        Point(model, worst.description, worst.models[model].right[radius], radius)
        for worst, radius in threats_of(run.analysis.worst_cases)
    )
    return Point(model, union.description, union.models[model].right[0.0], threats=threats)


def _points_at_radii(run: Run, model: str, rule: Rule, study: str) -> list[Point]:
    """The worst cases, or the proved shares."""
    norm = rule.attack_norm
    found = [
        (curve, radius)
        for curve in (run.analysis.proofs if study == CERTIFY else run.analysis.worst_cases)
        if norm in (None, curve.description.norm) and model in curve.models
        for radius in curve.models[model].right
        if rule.eps is not None or radius not in curve.description.added_radii
    ]
    if not found and study == CERTIFY:
        raise MissingResults(
            f"{model} has no proofs{f' in {norm}' if norm else ''} in {run.folder}. Add them with "
            "brittle compare --study certify."
        )
    if not found:
        where = f"in {norm} in this run." if norm else "in this run. Choose another --study."
        raise MissingResults(f"{model} met no attack {where}")
    if norm and rule.eps is not None:
        asked, radii = parse_radii(rule.eps, norm), [radius for _, radius in found]
        if not all(np.isclose(radius, radii).any() for radius in asked):
            have = some_of([format_radius(radius, norm) for radius in radii])
            raise MissingResults(f"The run's radii in {norm} are {have}. Choose --eps among them.")
        found = [(curve, radius) for curve, radius in found if np.isclose(radius, asked).any()]
    return [
        Point(model, c.description, c.models[model].right[radius], radius) for c, radius in found
    ]


def attacks_behind(analysis: Analysis, point: Point) -> list[Curve]:
    """The attacks that the point is the worst case of."""
    return attacks_at(analysis.all_attacks, point.model, point.description.norm, point.radius or 0)


def on_more_images(run: Run, points: Sequence[Point]) -> Iterator[Point]:
    """Yield each part of these points that ran on more images, and so may show more errors."""
    for point in points:
        for worst in point.worst_cases:
            curves = attacks_behind(run.analysis, worst)
            attacks = (
                worst.under(c) for c in curves if worst.radius in c.models[point.model].right
            )
            for part in attacks:
                if point.class_name:
                    part = part.of_class(point.class_name, run.images_of(point.class_name))
                if len(part.right) > len(point.right):
                    yield part
        yield from (worst for worst in point.threats if len(worst.right) > len(point.right))
