"""The tables that people read, and their Markdown, LaTeX and CSV forms."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from brittle.radii import format_radius
from brittle.report.analysis import Analysis
from brittle.report.curves import Curve


class Cell(NamedTuple):
    value: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.detail})" if self.detail else self.value


BLANK = Cell("–")


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    caption: str
    columns: list[str]
    rows: dict[str, list[Cell]]
    corner: str = "Model"


def percent(row: Any, images: int) -> Cell:
    """`images` is the count that the row's other cells have, so that a smaller n shows."""
    if not row.n:
        return Cell("–", "n = 0")
    fewer = f", n = {row.n}" if row.n != images else ""
    return Cell(f"{100 * row.value:.1f}", f"{100 * row.low:.1f}–{100 * row.high:.1f}{fewer}")


def accuracy_table(analysis: Analysis, curve: Curve) -> Table:
    values = analysis.values(curve, "accuracy").fillna({"eps": 0.0})
    found = {(row.model, row.eps): row for row in values.itertuples()}
    rows = {
        model: [
            *(percent(found[model, r], len(right)) if r in right else BLANK for r in curve.radii),
            Cell(str(len(right))),
        ]
        for model, right in curve.right.items()
    }
    columns = [format_radius(r, curve.norm) for r in curve.radii] if curve.norm else ["Accuracy"]
    caption = f"{curve.heading}: accuracy in %, with 95% intervals"
    return Table(curve.key, caption, [*columns, "Images"], rows)


def _grid(table: Table) -> list[list[str]]:
    body = [[name, *map(str, cells)] for name, cells in table.rows.items()]
    return [[table.corner, *table.columns], *body]


def markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)

    header, *body = ([escape(text) for text in row] for row in _grid(table))
    rule = [":--", *["--:"] * len(table.columns)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([escape(table.caption), "", *lines, ""])


_LATEX = str.maketrans(
    {
        **{char: rf"\{char}" for char in "&%$#_{}"},
        **{char: f"{{{char}}}" for char in "[*"},  # after a row's end, these would be its options
        "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
        "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}",
        "–": "--", "∞": r"$\infty$", "×": r"$\times$",
    }
)  # fmt: skip


def latex(table: Table) -> str:
    header, *body = (" & ".join(t.translate(_LATEX) for t in row) + r" \\" for row in _grid(table))
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{table.caption.translate(_LATEX)}}}",
        rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run a name that starts like a formula, so such a name gets a quote."""
    return str(frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(index=False))
