"""The paper's seven tables in its own layout, with this run's values in their cells."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from brittle.paper.agreement import UNLISTED_SAMPLE, WIDENED
from brittle.paper.published import why_not_run
from brittle.report.formats import BLANK, Cell, Section, Table

# Each table's title, what its values are, and the heading of its rows' names.
TABLES = {
    1: (
        "White-box attacks",
        "Clean accuracy (%), attack success rate (%) by L∞ radius (/255), and mean L2 distance",
        "Model",
    ),
    2: ("The Boundary attack", "Mean L2 distance", "Attack"),
    3: ("Bandits", "Attack success rate (%), and the mean queries of a success", "Bandits-TD (L2)"),
    4: ("Transfer", "Attack success rate (%) of I-FGSM at 16/255, by target model", "Source model"),
    5: ("The toy experiment", "Mean L2 distance, and millions of parameters", "Network"),
    6: ("ImageNet-C", "Accuracy (%), and the mean corruption error", "Model"),
    7: (
        "Universal perturbations",
        "Attack success rate (%) at 10/255, by target model",
        "Source model",
    ),
}
# The paper's headings, by the study, condition or metric that each stands for.
HEADINGS = {
    "imagenet": "Clean ImageNet",
    "neurips2017": "Clean NeurIPS",
    "pgd": "PGD",
    "fgsm": "FGSM",
    "cw": "C&W (L2)",
    "deepfool": "DeepFool (L2)",
    "boundary": "Boundary (L2)",
    "success %": "ASR",
    "mean queries": "#Q",
    "ddn": "DDN (L2)",
    "parameters (millions)": "#params",
    "clean": "ImageNet",
    "mCE": "mCE",
    "imagenet-c": "ImageNet-C",
}
AGREES, DIFFERS, DEPARTS = "agrees", "differs", "departs"
SIGNS = {AGREES: "✓", DIFFERS: "✗", DEPARTS: "*"}


class ComparedCell(Cell):
    """A cell whose mark says how it compares with the paper's value."""

    @property
    def marked(self) -> str:
        return f"{self.value} {SIGNS[self.mark]}"


def measured_sections(values: pd.DataFrame) -> Iterator[Section]:
    """A section for each table, with only those rows and columns that have a measured value."""
    for number, rows in _placed(values).dropna(subset="value").groupby("table"):
        title, caption, corner = TABLES[number]
        text = WIDENED if number in UNLISTED_SAMPLE else ""
        columns, cells = _grid(rows, [_measured(row) for row in rows.itertuples()])
        caption = f"Table {number}. {caption}"
        table = Table(f"paper-{number}", caption, columns, cells, corner, "upright")
        yield Section(f"table-{number}", f"Table {number}: {title}", text, [table])


def not_run_sections(values: pd.DataFrame) -> Iterator[Section]:
    """One section, if it is needed, with the published values that this run has no answer to."""
    tables = []
    for number, rows in _placed(values)[values.value.isna()].groupby("table"):
        title, _, corner = TABLES[number]
        caption = f"Table {number}: {title}, {len(rows)} of the paper's values"
        columns, cells = _grid(rows, [Cell(f"{value:g}") for value in rows.published])
        tables.append(
            Table(f"paper-{number}-not-run", caption, columns, cells, corner, "collapsed")
        )
    if tables:
        yield Section("not-run", "What was not run", why_not_run(values), tables)


def cell_name(row: Any) -> str:
    """Name a value by its place in the paper, as in "Table 1, ViT-B/16, PGD 0.3"."""
    down, across = _place(row)
    return f"Table {row.table}, {down}{' to' if row.source else ','} {across}"


def measured_text(row: Any) -> str:
    value, published, interval = _figures(row)
    return f"{value} ({interval}, n = {row.n}), and the paper has {published}"


def _place(row: Any) -> tuple[str, str]:
    """A value's row and column in the paper's table."""
    if row.source:
        return row.source, row.model
    key = next(key for key in (row.metric, row.condition, row.study) if key in HEADINGS)
    if row.table in (2, 3):
        return HEADINGS[key], row.model
    radius = row.condition.partition("eps=")[2].removesuffix("/255")
    return row.model, f"{HEADINGS[key]} {radius}".strip()


def _placed(values: pd.DataFrame) -> pd.DataFrame:
    """Add each value's row and column, and the column's position in its table."""
    places = [_place(row) for row in values.itertuples()]
    placed = values.join(pd.DataFrame(places, values.index, ["down", "across"]))
    # The values are listed in the paper's order, except that PGD's and FGSM's alternate.
    by_study = placed.iloc[placed.groupby("study", sort=False).ngroup().argsort(kind="stable")]
    return placed.assign(position=by_study.groupby(["table", "across"], sort=False).ngroup())


def _grid(rows: pd.DataFrame, cells: list[Cell]) -> tuple[list[str], dict[str, list[Cell]]]:
    at = dict(zip(zip(rows.down, rows.across, strict=True), cells, strict=True))
    columns = list(rows.sort_values("position").across.unique())
    return columns, {
        name: [at.get((name, column), BLANK) for column in columns] for name in rows.down.unique()
    }


def _figures(row: Any) -> tuple[str, str, str]:
    digits = {"mean L2": 3 if row.published < 10 else 2, "mean queries": 0}.get(row.metric, 1)
    value, low, high = (f"{number:.{digits}f}" for number in (row.value, row.low, row.high))
    published = f"{row.published:.{digits}f}" if row.metric == "mean L2" else f"{row.published:g}"
    return value, published, f"{low}–{high}"


def _measured(row: Any) -> Cell:
    value, published, interval = _figures(row)
    mark = DEPARTS if pd.isna(row.agrees) else AGREES if row.agrees else DIFFERS
    return ComparedCell(value, f"paper {published}; {interval}; n = {row.n}", mark)
