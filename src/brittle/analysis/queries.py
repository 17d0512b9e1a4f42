"""What query attacks achieve as their budget grows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brittle.analysis.curves import Curve, beyond
from brittle.analysis.records import Records
from brittle.analysis.statistics import mean_interval
from brittle.analysis.summary import Row, Value, median_distance, row, share
from brittle.core.records import TRACE_MARKS

Measure = tuple[Value, float, int]  # a value, its radius, and its query budget or else 0


def query_rows(curve: Curve, clean: Curve, records: Records) -> Iterator[Row]:
    most = max(
        int(rows[curve.description.counted].max())
        for _, rows in records.by_model(curve.description)
    )
    marks = [*(mark for mark in TRACE_MARKS if mark < most), max(most, 1)]
    by_kind = _by_trace if curve.description.kind == "distance" else _by_success
    for model, scores in curve.models.items():
        was_right = clean.was_right(model, scores.right.index)
        rows = records.of(curve.description, model).set_index("image")
        rows = rows[rows.index.isin(was_right.index[was_right]) & (rows.target != rows.label)]
        for value, eps, mark in by_kind(curve, rows, marks):
            yield row(curve.description, model, value, eps, str(mark or ""))


def _mean_queries(counts: pd.Series) -> Value:
    return Value("mean_queries", counts.mean(), *mean_interval(counts.to_numpy(float)), len(counts))


def _by_success(curve: Curve, rows: pd.DataFrame, marks: list[int]) -> Iterator[Measure]:
    # An example that was carried up the radii cost what it cost where it was found.
    succeeded = (rows.attack != "") & (rows.hit != 0)
    rows = rows.assign(attack=rows.attack.where(succeeded, ""))
    broken = rows[rows.attack != ""]
    found_with = broken.groupby("image")[curve.description.counted].first()
    for radius, here in rows.groupby("eps"):
        cost = found_with.reindex(here.index).where(here.attack != "", np.inf)
        yield _mean_queries(cost[cost < np.inf]), radius, 0
        for mark in marks:
            within = 1 - beyond(cost.where(here.correct.notna()), mark)
            yield share("fooled_by_queries", within), radius, mark


def _by_trace(curve: Curve, rows: pd.DataFrame, marks: list[int]) -> Iterator[Measure]:
    yield _mean_queries(rows[curve.description.counted][rows.attack != ""]), np.nan, 0
    traces, radius = rows.trace_distances[rows.distance.notna()], curve.description.radii[-1]
    for index, mark in enumerate(marks):
        # A search that ended early keeps its last distance.
        distance = pd.Series([trace[min(index, len(trace) - 1)] for trace in traces], dtype=float)
        yield median_distance("median_distance_by_queries", distance), np.nan, mark
        yield share("fooled_by_queries", 1 - beyond(distance, radius)), radius, mark
