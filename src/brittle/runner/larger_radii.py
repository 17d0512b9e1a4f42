"""Adds larger radii while the default ones leave every model untouched."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from brittle.analysis.convergence import UNTOUCHED
from brittle.analysis.curves import measured, worst_cases
from brittle.analysis.duplicates import Duplicates
from brittle.analysis.records import Records
from brittle.core.radii import NORMS, format_radius, parse_radii
from brittle.runner.effort import until_converged
from brittle.runner.schedule import Schedule
from brittle.studies.measurement import Measurement
from brittle.studies.plan import plan_measurements

GROWTH = 1.5  # at least, from one radius to the next
FALLEN = 0.5  # of some model's images, at which no further radius is added


def until_a_model_falls(schedule: Schedule) -> Iterator[Schedule]:
    """Yield the schedule, and after each has run, another for any work that it calls for."""
    yield from until_converged(schedule)
    for norm in dict.fromkeys(m.description.norm for m in schedule.measurements):
        growing = _growing(schedule, norm)
        while growing and (radius := _next_radius(schedule, growing)):
            schedule.display.status(
                f"No model has fallen, so the {NORMS[norm].title} radius "
                f"{format_radius(radius, norm)} is added"
            )
            growing = _with_radius(schedule, growing, radius)
            yield from until_converged(replace(schedule, measurements=growing))


def _growing(schedule: Schedule, norm: str) -> list[Measurement]:
    """The attacks in this norm, if their radii are Brittle's to choose."""
    context = schedule.context
    here = [m for m in schedule.measurements if m.description.norm == norm and m.follows_eps]
    attacks = [m for m in here if m.description.kind in ("radius", "distance", "proof")]
    # The folder's other models and images would be left without the new radius.
    whole = dict.fromkeys(context.models, len(context.items))
    may_grow = all(
        m.may_add_radii and schedule.manifest.measurements[m.description.key].images == whole
        for m in attacks
    )
    return attacks if may_grow and any(m.description.attacks for m in attacks) else []


def _next_radius(schedule: Schedule, attacks: Sequence[Measurement]) -> float | None:
    store, manifest = schedule.context.store, schedule.manifest
    copies = Duplicates(store.images())
    records, order = Records(store, manifest, copies), pd.Index(copies.distinct, name="image")
    clean, *curves = (
        measured(manifest.measurements[key], records, order)
        for key in ("clean", *(m.description.key for m in attacks if m.description.attacks))
    )
    (worst,) = worst_cases(clean, curves)
    norm, largest, lost = worst.description.norm, worst.radii[-1], []
    for model, scores in worst.models.items():
        right = scores.right[largest].dropna()
        had = clean.models[model].right[0.0][right.index].sum()
        # A model whose attacks fail looks untouched at any radius.
        if had and all(check.passed or check.remedy for check in manifest.models[model].checks):
            lost.append(1 - right.sum() / had)
    if not lost or max(lost) >= (FALLEN if worst.description.added_radii else UNTOUCHED):
        return None
    choices = parse_radii(NORMS[norm].round_radii, norm)
    return next((radius for radius in choices if radius >= GROWTH * largest), None)


def _with_radius(
    schedule: Schedule, attacks: Sequence[Measurement], radius: float
) -> list[Measurement]:
    """Plan the attacks as a resumed run would, and store that before any record of the radius."""
    context, entries = schedule.context, schedule.manifest.measurements
    keys = [attack.description.key for attack in attacks]
    for key in keys:
        entries[key].added_radii += (radius,)
    planned = [m for m in plan_measurements(context.settings, entries) if m.description.key in keys]
    for measurement in planned:
        measurement.set_shape(context.reader.space.shape)
        description, entry = measurement.description, entries[measurement.description.key]
        entry.radii, entry.settings["eps"] = description.radii, description.epsilons
    context.store.save_manifest(schedule.manifest)
    return planned
