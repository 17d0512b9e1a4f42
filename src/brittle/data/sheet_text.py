"""Reads a CSV file as a table of text, whatever its separator and wherever its header stands."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from brittle.core import limits
from brittle.core.errors import BrittleError

if TYPE_CHECKING:
    from pandas import DataFrame

HEADER_WITHIN = 20  # rows; a title may stand above the header
HeaderTest = Callable[[list[str], list[str]], bool]  # sees a row and the next


class Header(NamedTuple):
    cells: list[str]
    delimiter: str
    line: int  # its last, or 0 if the sheet has no header


def read_text(sheet: Path) -> str:
    try:
        return limits.read_text(sheet, limits.SHEET_MB)
    except UnicodeDecodeError:
        raise BrittleError(f"{sheet} is not UTF-8 text. Save the sheet as 'CSV UTF-8'.") from None


def find_header(sheet: Path, text: str, tests: Sequence[HeaderTest]) -> Header | None:
    """The first row to pass the first test that any passes."""
    candidates = []
    for delimiter in ",;\t|":
        rows = [*islice(records(sheet, text, delimiter), HEADER_WITHIN + 1), (0, 0, [])]
        for (_, last, cells), (_, _, below) in pairwise(rows):
            candidates.append((Header([cell.casefold() for cell in cells], delimiter, last), below))
    passing = (
        header for test in tests for header, below in candidates if test(header.cells, below)
    )
    return next(passing, None)


def records(sheet: Path, text: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that isn't blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield first, reader.line_num, cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise BrittleError(f"{sheet}, line {first}: {error}. Is a quote not closed?") from None


def read_table(sheet: Path, text: str, header: Header) -> "DataFrame":
    """The rows below the header, by their line numbers."""
    import pandas as pd

    rows, width, lines = {}, len(header.cells), text.split("\n")
    for first, last, cells in records(sheet, text, header.delimiter):
        if first <= header.line:
            continue
        if last > first and not _is_closed(lines[first - 1 : last], header.delimiter):
            raise BrittleError(f"{sheet}, line {first}, has a quote that is not closed.")
        if any(cells[width:]):
            raise BrittleError(
                f"{sheet}, line {first}, has more cells than the header. "
                "Put quotes around a value that contains the separator."
            )
        rows[first] = [cell.replace("\n", " ") for cell in (cells + [""] * width)[:width]]
    table = pd.DataFrame(list(rows.values()), list(rows), header.cells, dtype=object)
    return table.rename_axis("line")


def plain_cell(cell: str) -> str:
    """Write a whole number plainly, where a spreadsheet has 3.0, 3,00 or 3E+00."""
    if not re.fullmatch(r"\d+([.,]0{1,2}|([.,]\d+)?[eE]\+\d\d)", cell):
        return cell
    number = Decimal(cell.replace(",", "."))
    return str(int(number)) if number == int(number) else cell


def _is_closed(lines: list[str], delimiter: str) -> bool:
    """Tell a line break inside quotes from a stray quote, which swallows the rows below it."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True
