"""The results as text: the scorecard first, and the verdict last so that it stays on screen."""

from collections.abc import Iterable
from itertools import chain

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from brittle.analysis.analyse import Analysis
from brittle.analysis.decision import decide
from brittle.analysis.looks import at_its_look
from brittle.analysis.notes import merged, remedies
from brittle.analysis.ranking import rankings
from brittle.analysis.slices import slice_table
from brittle.analysis.withholding import WITHHELD
from brittle.core.naming import printable
from brittle.report.checks import tally
from brittle.report.formats import Table
from brittle.report.scorecard import scorecard_table
from brittle.report.sections import sections
from brittle.report.slices import slice_sections
from brittle.store.manifest import Note

GAP = 3  # between columns


@at_its_look
def print_results(analysis: Analysis, console: Console) -> None:
    print_table(scorecard_table(analysis), console)
    by_slice = [s for s in slice_sections(analysis, slice_table(analysis)) if s.key == "slices"]
    for section in (*sections(analysis), *by_slice):
        for table in section.tables:
            print_table(table, console)
    found = rankings(analysis)
    for ranking in found:
        console.print(Text(ranking.basis, "bold"), soft_wrap=True)
        for line in [*(": ".join(standing) for standing in ranking.standings), *ranking.pairs]:
            console.print(Padding(Text(line), (0, 0, 0, 2), expand=False))
        console.print()
    for line in (f"Checks: {tally(analysis)}.", *remedies(analysis.manifest), ""):
        console.print(Text(printable(line)), soft_wrap=True)
    print_notes(analysis.notes, console)
    said: set[str] = set()
    for ranking in found:
        rest = [
            *(printable(text) for text in ranking.withheld if text not in said),
            *ranking.advice,
        ]
        said |= {*ranking.withheld}
        console.print(
            Text(" ").join([Text(ranking.headline, "bold"), *map(Text, rest)]), soft_wrap=True
        )
    decision = decide(analysis)
    if decision.headline and not decision.doubt:
        rest = [*decision.reasons, *decision.costs]
        choice = Text(" ").join([Text(decision.headline, "bold"), *map(Text, rest)])
        console.print(Text("\n") + choice, soft_wrap=True)
    for line in (*decision.brackets, *decision.weaknesses):
        console.print(Text(printable(line)), soft_wrap=True)


def print_notes(notes: Iterable[Note], console: Console) -> None:
    for note in (shown := merged(notes)):
        label = ("Withheld: ", "bold red") if note.gap == WITHHELD else ("Note: ", "yellow")
        console.print(Text.assemble(label, printable(str(note))), soft_wrap=True)
    if shown:
        console.print()


def print_table(table: Table, console: Console) -> None:
    """Print a table a few columns at a time, so that no interval is cut to fit the width."""
    if table.layout == "collapsed":
        return
    console.print(Text(printable(table.caption), "bold"), soft_wrap=True)
    names, columns = list(table.rows), table.columns
    cells = [[str(cell) for cell in row] for row in table.rows.values()]
    if table.layout == "transposed":
        names, columns, cells = columns, names, [list(row) for row in zip(*cells, strict=True)]
    widest = GAP + max(map(len, chain(*cells, ["0.1/255"])))
    label = min(max(map(len, names), default=0), console.width // 3)
    across = max(1, (console.width - label) // widest)
    for start in range(0, len(columns), across):
        shown = slice(start, start + across)
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        grid.add_column(overflow="fold", min_width=label)
        for column in columns[shown]:
            grid.add_column(Text(printable(column)), justify="right", overflow="fold")
        for name, row in zip(names, cells, strict=True):
            grid.add_row(*(Text(printable(text)) for text in [name, *row[shown]]))
        console.print(grid, "")
