"""Takes the withheld figures out of a run's results, so that nothing further is made from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from brittle.analysis.curves import Curve, Scores, rows_of
from brittle.analysis.grids import Grid
from brittle.analysis.spectra import Spectra
from brittle.analysis.summary import COLUMNS, Value, row
from brittle.analysis.trust import Result, Trust
from brittle.core.records import Description
from brittle.store.manifest import Note

WITHHELD = "withheld"
NO_VALUE = Value(WITHHELD, np.nan, np.nan, np.nan, 0)


def fit_curve(curve: Curve, trust: Trust) -> Curve:
    models = {
        model: _blank(scores) if trust.causes(curve.description, [model]) else scores
        for model, scores in curve.models.items()
    }
    return replace(curve, models=models)


def _blank(scores: Scores) -> Scores:
    return replace(
        scores,
        right=scores.right * np.nan,
        breaks=scores.breaks[[]],
        distance=None if scores.distance is None else scores.distance * np.nan,
        hit=None if scores.hit is None else scores.hit * np.nan,
    )


def fit_grid(grid: Grid, trust: Trust) -> Grid:
    models = {
        model: {
            cell: right * np.nan if trust.causes(grid.description, [model], cell.source) else right
            for cell, right in cells.items()
        }
        for model, cells in grid.models.items()
    }
    return replace(grid, models=models)


def fit_spectra(spectra: Spectra, trust: Trust) -> Spectra:
    kept = {m: s for m, s in spectra.models.items() if not trust.causes(spectra.description, [m])}
    return replace(spectra, models=kept)


def fit_summary(summary: pd.DataFrame, results: Sequence[Result], trust: Trust) -> pd.DataFrame:
    """Empty each withheld value, and add a row that names the check that withholds it."""
    summary, added = summary.copy(), []
    described = {result.description.key: result.description for result in results}
    for failure in trust.failures:
        for key, source in sorted(failure.figures):
            rows = rows_of(summary[summary.model == failure.model], described[key])
            rows = rows[rows.source == source] if source else rows
            summary.loc[rows.index, ["value", "low", "high", "n"]] = NO_VALUE[1:]
            summary = summary.drop(rows.index[rows.metric == "failures"])
            name = failure.check.name
            added.append(row(described[key], failure.model, NO_VALUE, None, name, source))
    if not added:
        return summary
    causes = pd.DataFrame(added, columns=COLUMNS).drop_duplicates()
    return pd.concat([summary, causes], ignore_index=True)


def withheld_notes(results: Sequence[Result], trust: Trust) -> Iterator[Note]:
    described = {result.description.key: result.description for result in results}
    for failure in (failure for failure in trust.failures if failure.figures):
        named = _named(failure.figures, described)
        text = f"{failure.cause} These figures of it are withheld: {named}."
        yield Note(text=text, model=failure.model, gap=WITHHELD)


def _named(figures: frozenset[tuple[str, str]], described: Mapping[str, Description]) -> str:
    sources = dict(figures)
    return "; ".join(
        f"{description.heading}{', made on itself' if sources[key] else ''}"
        for key, description in described.items()
        if key in sources
    )
