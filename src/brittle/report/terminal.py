"""The results as text: the tables, then the verdict, where the eye ends up."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from brittle.report.analysis import Analysis
from brittle.report.sections import sections
from brittle.report.tables import Table
from brittle.report.verdict import verdicts

CELL_WIDTH = 22


def print_results(analysis: Analysis, console: Console) -> None:
    for section in sections(analysis):
        for table in section.tables:
            _print_table(table, console)
    for verdict in verdicts(analysis):
        console.print(Text(verdict.headline, "bold"), soft_wrap=True)
        console.print(Text(verdict.basis), soft_wrap=True)
        for line in [*(": ".join(standing) for standing in verdict.standings), *verdict.pairs]:
            console.print(Padding(Text(line), (0, 0, 0, 2), expand=False))
        console.print()
    for note in analysis.notes:
        console.print(Text.assemble(("Note: ", "yellow"), str(note)), soft_wrap=True)


def _print_table(table: Table, console: Console) -> None:
    """On its side, a few models at a time, so that no interval is cut to fit the width."""
    console.print(Text(table.caption, "bold"), soft_wrap=True)
    names = list(table.rows)
    across = max(1, (console.width - 12) // CELL_WIDTH)
    for start in range(0, len(names), across):
        shown = names[start : start + across]
        grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        grid.add_column(no_wrap=True)
        for name in shown:
            grid.add_column(Text(name), justify="right", overflow="fold")
        for index, column in enumerate(table.columns):
            grid.add_row(Text(column), *(Text(str(table.rows[name][index])) for name in shown))
        console.print(grid, "")
