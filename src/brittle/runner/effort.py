"""Raises the strong study's effort on each model whose accuracy is still falling."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from brittle.analysis.convergence import MOST_EFFORT, last_falls
from brittle.analysis.curves import measured
from brittle.analysis.duplicates import Duplicates
from brittle.analysis.records import Records
from brittle.runner.schedule import Schedule
from brittle.studies.measurement import Measurement
from brittle.studies.strong import StrongMeasurement


def until_converged(schedule: Schedule) -> Iterator[Schedule]:
    """Yield the schedule, and after each has run, another for the searches that must go on."""
    yield schedule
    rising: list[Measurement] = [
        m for m in schedule.measurements if isinstance(m, StrongMeasurement) and m.may_raise_effort
    ]
    while rising := [m for m in rising if _double_efforts(m, schedule)]:
        # Before any record of the new effort, so that a resume goes on at it.
        schedule.context.store.save_manifest(schedule.manifest)
        yield replace(schedule, measurements=rising)


def _double_efforts(measurement: Measurement, schedule: Schedule) -> bool:
    """Double the effort of each model that needs it, and return whether any did."""
    context, description = schedule.context, measurement.description
    entry = schedule.manifest.measurements[description.key]
    copies = Duplicates(context.store.images())
    records = Records(context.store, schedule.manifest, copies)
    curve = measured(entry, records, pd.Index(copies.distinct, name="image"))
    doubled = {}
    for model, fall in last_falls(curve, records).items():
        # The folder's other images would be left behind at the lower effort.
        has_every_image = model in context.models and len(context.items) >= entry.images[model]
        if fall.goes_on and fall.effort < MOST_EFFORT and has_every_image:
            doubled[model] = min(2 * fall.effort, MOST_EFFORT)
            schedule.display.status(
                f"The accuracy of {model} is still falling, so its effort rises to "
                f"{doubled[model]:g}"
            )
    entry.raised_efforts = description.raised_efforts = description.raised_efforts | doubled
    return bool(doubled)
