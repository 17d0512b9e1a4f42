"""What a report is made of, sections and tables, and a table's Markdown, LaTeX and CSV forms."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import pandas as pd
from matplotlib.axes import Axes

from brittle.analysis.scorecard import BEST, FEWER_ATTACKS
from brittle.analysis.trust import FAILED
from brittle.analysis.withholding import WITHHELD
from brittle.core.naming import printable

SIDE_BY_SIDE = 4  # more models than this don't fit across a terminal, or half a page
FORMULA = re.compile(r"[=+\-@\t\r]")
MARKS = {BEST: "★", FEWER_ATTACKS: "⚠", FAILED: "⚠"}


class Cell(NamedTuple):
    value: str
    detail: str = ""
    mark: str = ""  # a key of MARKS

    @property
    def marked(self) -> str:
        return f"{self.value} {MARKS[self.mark]}" if self.mark else self.value

    def __str__(self) -> str:
        return f"{self.marked} ({self.detail})" if self.detail else self.marked


BLANK = Cell("–")
NO_FIGURE = Cell(WITHHELD)


def why_withheld(causes: Mapping[str, str]) -> str:
    return " ".join(f"Withheld for {name}: {cause}" for name, cause in causes.items())


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    caption: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    corner: str = "Model"  # the heading of the rows' names
    # How the terminal prints it. A collapsed table is long, and only the page shows it.
    layout: Literal["transposed", "upright", "collapsed"] = "transposed"
    withheld: str = ""  # the causes, which go in its files, since those get copied without the page
    in_words: bool = False  # its cells are sentences, which wrap
    repeats: bool = False  # the scorecard has its values, so the page folds it away

    def with_models_across(self) -> "Table":
        """The table with a column for each model, as the others have, if the models are few."""
        if self.layout != "transposed" or not 0 < len(self.rows) <= SIDE_BY_SIDE:
            return self
        columns = map(list, zip(*self.rows.values(), strict=True))
        rows = dict(zip(self.columns, columns, strict=True))
        return replace(self, columns=list(self.rows), rows=rows, corner="", layout="upright")

    @property
    def whole_caption(self) -> str:
        return f"{self.caption}. {self.withheld}" if self.withheld else self.caption


Handles = dict[str, Any]  # the legend's entries, by name
Drawing = Callable[[Axes], Handles | None]


@dataclass(frozen=True)
class Section:
    key: str
    heading: str
    text: str
    tables: list[Table]
    drawings: dict[str, Drawing] = field(default_factory=dict)  # by their files' name
    withheld: str = ""  # the causes, which go in its figures' files too
    folded: bool = False  # the page shows it only on request
    only_as_files: tuple[str, ...] = ()  # the drawings that would repeat another on the page

    def prefixed(self, prefix: str) -> "Section":
        """A copy whose files don't overwrite those of the same study in another run."""
        tables = [replace(table, name=f"{prefix}-{table.name}") for table in self.tables]
        drawings = {f"{prefix}-{name}": draw for name, draw in self.drawings.items()}
        return replace(self, key=f"{prefix}-{self.key}", tables=tables, drawings=drawings)


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", _one_line(text))

    rows = [[name, *map(str, cells)] for name, cells in table.rows.items()]
    titles = [table.corner, *table.columns]
    header, *body = ([escape(text) for text in row] for row in (titles, *rows))
    rule = [":--", *[":--" if table.in_words else "--:"] * len(table.columns)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([escape(table.whole_caption), "", *lines, ""])


_LATEX = str.maketrans(
    {
        **{char: rf"\{char}" for char in "&%$#_{}"},
        **{char: f"{{{char}}}" for char in "[*"},  # after a row's end, these would be its options
        "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
        "–": "--", "∞": r"$\infty$", "×": r"$\times$", "·": r"$\cdot$", "±": r"$\pm$",
        "★": r"$\star$", "⚠": r"$\ddagger$", "†": r"$\dagger$",
        "✓": r"$\surd$", "✗": r"$\times$",
    }
)  # fmt: skip


def latex_text(text: str) -> str:
    return _one_line(text).translate(_LATEX)


def latex(table: Table) -> str:
    """Write a booktabs table, with each interval under its value so that five radii fit a page."""

    def stacked(cell: Cell) -> str:
        details = [rf"{{\scriptsize {latex_text(p)}}}" for p in cell.detail.split("; ") if p]
        lines = r"\\".join([latex_text(cell.marked), *details])
        return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{lines}\end{{tabular}}" if details else lines

    rows = [latex_row(latex_text(name), *map(stacked, its)) for name, its in table.rows.items()]
    titles = [table.corner, *table.columns]
    wrapped = rf"p{{{0.85 / len(titles):.2f}\linewidth}}" * len(titles) if table.in_words else ""
    return booktabs(table.name, table.whole_caption, titles, rows, wrapped)


def latex_row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def booktabs(
    name: str, caption: str, titles: Sequence[str], body: Sequence[str], columns: str = ""
) -> str:
    columns = columns or "l" + "r" * (len(titles) - 1)
    lines = [
        r"% Needs \usepackage{booktabs}, and LuaLaTeX or XeLaTeX for names in other scripts.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex_text(caption)}}}",
        rf"\label{{tab:{name}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", latex_row(*map(latex_text, titles)), r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def csv(frame: pd.DataFrame, header: bool = True) -> str:
    """Write a CSV, with a quote before any text that a spreadsheet would run as a formula."""
    texts = {
        text
        for _, cells in frame.select_dtypes(exclude="number").items()
        for text in cells.unique()
    }
    quoted = {
        text: f"'{text}"
        for text in (*texts, *frame.columns)
        if isinstance(text, str) and FORMULA.match(text)
    }
    frame = frame.replace(quoted).rename(columns=quoted) if quoted else frame
    return str(frame.to_csv(index=False, header=header))
