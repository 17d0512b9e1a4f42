"""The scorecard as a table for people."""

from brittle.analysis.analyse import Analysis
from brittle.analysis.scorecard import BEST, FEWER_ATTACKS, Column, Entry, scorecard
from brittle.core.radii import format_distance
from brittle.report.formats import BLANK, MARKS, NO_FIGURE, SIDE_BY_SIDE, Cell, Table, why_withheld

MEANINGS = {
    BEST: "ahead of all the others by the test",
    FEWER_ATTACKS: "met fewer attacks than another",
}


def scorecard_table(analysis: Analysis) -> Table:
    card, view = scorecard(analysis), analysis.by_group
    columns = [column for column in card.columns if column.entries]
    rows = {
        name: [cell for column in columns for cell in _cells(column, name)] for name in card.members
    }
    caption = f"Scorecard: {view.accuracy} in %"
    if view.of_groups:
        caption += " (each group's mean)"
    caption += ", with 95% intervals"
    if len(analysis.counts) > 1:
        caption += f", on the {min(analysis.counts)} images that all the results share"
    if view.worst_cases:
        caption += "; at a radius, the worst case"
    for mark in sorted({cell.mark for cells in rows.values() for cell in cells} - {""}):
        caption += f". {MARKS[mark]} {MEANINGS[mark]}"
    titles, corner = [title for c in columns for title in _titles(c)], view.noun.capitalize()
    few = len(rows) <= SIDE_BY_SIDE
    withheld = why_withheld(card.withheld)
    return Table(
        "scorecard", caption, titles, rows, corner, "transposed" if few else "upright", withheld
    )


def _titles(column: Column) -> list[str]:
    """The weakest slice or class has one column for its name, and one for its accuracy."""
    kind = column.key.removeprefix("weakest_")
    return [column.title] if kind == column.key else [column.title, f"Accuracy in that {kind}"]


def _cells(column: Column, name: str) -> list[Cell]:
    if (entry := column.entries.get(name)) is None:
        return [BLANK] * len(_titles(column))
    return [Cell(entry.where), _cell(column, entry)] if entry.where else [_cell(column, entry)]


def _cell(column: Column, entry: Entry) -> Cell:
    if entry.cause:
        return NO_FIGURE
    if column.unit == "count":
        return Cell(f"{entry.value:,.0f}")
    if column.unit == "milliseconds":
        return Cell(f"{float(f'{entry.value:.2g}'):g}")
    write = {
        "share": lambda share: f"{100 * share:.1f}",
        "distance": lambda distance: format_distance(distance, column.norm),
    }[column.unit]
    value, low, high = map(write, (entry.value, entry.low, entry.high))
    return Cell(value, f"{low}–{high}", entry.mark)
