"""Pairs a run's points with an earlier run's, if the two were measured alike."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from brittle.analysis.curves import Curve
from brittle.analysis.gate.checks import Check, MissingResults
from brittle.analysis.gate.points import (
    Point,
    Run,
    clean_point,
    corruption_cells,
    corruption_point,
    named_point,
    union_point,
)
from brittle.analysis.gate.rules import Rule
from brittle.core.errors import some_of
from brittle.core.records import CERTIFY, SHIFTS, TRANSFORMS, UNION, Description

SHARED = 0.9  # the share of the earlier run's images that this run must have too
Pair = tuple[Point, Point]  # now and before, on the same images


def studies(rule: Rule, run: Run, old: Run) -> list[str]:
    """The studies to compare, which default to all that either run has."""
    if rule.names_a_study:
        return [rule.study]
    present = {
        "clean": run.analysis.has_clean,
        "worst_case": rule.attack_norm or run.analysis.worst_cases or old.analysis.worst_cases,
        CERTIFY: run.analysis.proofs or old.analysis.proofs,
        UNION: not rule.attack_norm and (run.analysis.unions or old.analysis.unions),
        "corruptions": run.corruptions or old.corruptions,
        TRANSFORMS: run.named(TRANSFORMS) or old.named(TRANSFORMS),
        SHIFTS: (run.named(SHIFTS) or old.named(SHIFTS)) and not (rule.slice or rule.class_name),
    }
    return [study for study, is_there in present.items() if is_there]


def paired(
    points: Sequence[Point], run: Run, old: Run, rule: Rule
) -> tuple[list[Pair], list[Check]]:
    """Return the pairs, and a warning if they leave out images."""
    _check_same_images(run, old)
    attacked = any(point.worst_cases for point in points)
    lacking = sorted(_worst_cases(old).keys() - _worst_cases(run).keys())
    if attacked and lacking and not rule.attack_norm:
        norms = some_of(lacking)
        raise MissingResults(f"Only {old.folder} has attacks in {norms}. Choose with --norm.")
    for study in {point.description.study for point in points} & {TRANSFORMS, SHIFTS}:
        is_narrowed = rule.transform or rule.shift or rule.corruption
        if not is_narrowed and (gone := sorted(old.named(study).keys() - run.named(study).keys())):
            raise MissingResults(f"Only {old.folder} has the {study} {some_of(gone)}.")
    pairs, shared = [_pair(point, run, old) for point in points], {*run.images} & {*old.images}
    if len(shared) < len(old.images):
        text = f"This run has only {len(shared)} of the {len(old.images)} images of {old.folder}."
        return pairs, [Check(result="warn", text=text)]
    return pairs, []


def unmatched(pairs: Sequence[Pair], old: Run, rule: Rule) -> Iterator[Check]:
    """Name the earlier run's models that this run lacks, which fail a rule on their group."""
    matched = {before.model for _, before in pairs}
    if lacking := [model for model in old.models(rule.model) if model not in matched]:
        text = f"Only {old.folder} has {some_of(lacking)}, so a fall there can't show."
        if rule.model:
            yield Check(result="fail", reason="missing", text=text)
        else:
            yield Check(result="warn", text=text)


def _check_same_images(run: Run, old: Run) -> None:
    now, before = (each.analysis.manifest.data for each in (run, old))
    if (now.shape, now.crop, now.resize) != (before.shape, before.crop, before.resize):
        way_out = "Use the same in both runs."
        if now.shape == before.shape and not before.resize.always:
            way_out = f"Run this one again with --crop {before.crop:g}."
        raise MissingResults(f"{old.folder} has another image size or crop. {way_out}")
    if now.decoding != before.decoding:
        raise MissingResults(f"{old.folder} has another --alpha or --exif. Use the same in both.")
    if now.restricted != before.restricted:
        raise MissingResults(f"Only one of this run and {old.folder} has --restrict-classes.")


def _pair(point: Point, run: Run, old: Run) -> Pair:
    before = _earlier(point, run, old)
    same = set(run.images_in(point.description)) & set(old.images_in(before.description))
    shared = pd.Index([entry.image for entry in same])
    if point.class_name:
        before = before.of_class(point.class_name, old.images_of(point.class_name))
    images = before.right.index.intersection(point.right.index).intersection(shared)
    if images.empty or len(images) < SHARED * len(before.right):
        raise MissingResults(
            f"{old.folder} doesn't share its images with this run: {len(images)} of its "
            f"{len(before.right)} have a result here ({point}), and nine in ten must. Use the "
            "same data, --seed and --limit."
        )
    return replace(point, right=point.right[images]), replace(before, right=before.right[images])


def _earlier(point: Point, run: Run, old: Run) -> Point:
    """Find this point in the earlier run, for the model of the same name or else its only model."""
    names = list(old.analysis.manifest.models)
    if point.model not in names and len(names) > 1:
        raise MissingResults(f"{old.folder} has no model {point.model!r}. Choose with --model.")
    model = point.model if point.model in names else names[0]
    if point.threats:
        for threat in point.threats:
            _earlier(threat, run, old)
        return union_point(old, model)

    if point.description.kind == "clean":
        return clean_point(old, model)

    if point.is_proved:
        return _earlier_proofs(replace(point, model=model), old)

    if name := point.description.condition:
        found = named_point(old, model, point.description.study, name)
        if found.description.settings != point.description.settings:
            raise _met_other(f"code for {name}", model, old)
        return found

    if point.radius is None:
        if _corruptions(run, point.model, point) != _corruptions(old, model, point):
            raise _met_other("corruptions, severities", model, old)
        return corruption_point(old, model, point.corruption)

    now, before = _attacks(run, point.model, point), _attacks(old, model, point)
    _check_same_revisions(now, before, old)
    if _settings(now, point.radius) != _settings(before, point.radius):
        raise _met_other("attacks, radii", model, old)
    ours, theirs = (
        r.analysis.manifest.models[m].draws for r, m in ((run, point.model), (old, model))
    )
    if ours and theirs and ours != theirs:
        raise MissingResults(
            f"The attacks on {model} had {theirs} draws in {old.folder} and {ours} here, so a "
            "change in its accuracy would say nothing. Give it the same 'draws' in both."
        )
    return replace(point, model=model).under(_worst_cases(old)[point.description.norm])


def _earlier_proofs(point: Point, old: Run) -> Point:
    settings = point.description.settings | {"eps": ""}
    for curve in old.analysis.proofs:
        is_alike = curve.description.settings | {"eps": ""} == settings
        is_there = point.model in curve.models and point.radius in curve.radii
        if curve.description.key == point.description.key and is_alike and is_there:
            return point.under(curve)
    raise _met_other("proofs, radii", point.model, old)


def _met_other(what: str, model: str, old: Run) -> MissingResults:
    return MissingResults(
        f"{model} met other {what} or settings in {old.folder}, so a change in its accuracy would "
        "say nothing. Run both with the same settings."
    )


def _attacks(run: Run, model: str, point: Point) -> list[Description]:
    curves = (curve for curve in run.analysis.all_attacks if model in curve.models)
    return [
        curve.description for curve in curves if curve.description.norm == point.description.norm
    ]


def _check_same_revisions(now: list[Description], before: list[Description], old: Run) -> None:
    revisions = {description.study: description.revision for description in before}
    for description in now:
        if (
            earlier := revisions.get(description.study, description.revision)
        ) != description.revision:
            raise MissingResults(
                f"{old.folder} has revision {earlier} of {description.study}, and this run has "
                f"{description.revision}, so a change in accuracy would say nothing. Run the "
                "older one again, in a new folder."
            )


def _settings(attacks: list[Description], radius: float) -> Any:
    def alike(attack: Description) -> dict[str, Any]:
        # `eps` repeats the radii, in the order that they joined the run.
        settings = attack.settings | {"export": "", "eps": ""}
        # From the default up, an effort only says where the accuracy stopped falling.
        return settings | {"effort": min(attack.effort, 1)} if attack.effort else settings

    return {each.study: (alike(each), each.fixed_radii, radius in each.radii) for each in attacks}


def _corruptions(run: Run, model: str, point: Point) -> Any:
    grid, cells = corruption_cells(run, model, point.corruption)
    return set(cells), grid.description.revision, grid.description.settings.get("frost")


def _worst_cases(run: Run) -> dict[str, Curve]:
    return {curve.description.norm: curve for curve in run.analysis.worst_cases}
