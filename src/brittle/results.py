"""What `brittle.compare` returns."""

import io

import pandas as pd
from rich.console import Console

from brittle.report.analysis import Analysis
from brittle.report.methods import methods
from brittle.report.page import notebook_html
from brittle.report.terminal import print_results
from brittle.report.verdict import verdicts


class Results:
    """A run's results. It prints as the terminal's tables, and displays itself in a notebook."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    @property
    def summary(self) -> pd.DataFrame:
        """Every value with its 95% interval, as in summary.csv."""
        return self._analysis.summary.copy()

    @property
    def records(self) -> pd.DataFrame:
        """One row for each image and measurement."""
        return self._analysis.records.copy()

    @property
    def comparisons(self) -> pd.DataFrame:
        """The paired tests between models, as in comparisons.csv."""
        return self._analysis.comparisons.copy()

    @property
    def verdict(self) -> str:
        """The answer in plain words, a line for each norm."""
        return "\n".join(verdict.headline for verdict in verdicts(self._analysis))

    @property
    def methods(self) -> str:
        """A paragraph that states what was run, as in methods.txt."""
        return methods(self._analysis)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        return [str(note) for note in self._analysis.notes]

    def __repr__(self) -> str:
        text = io.StringIO()
        print_results(
            self._analysis, Console(file=text, width=100, force_jupyter=False, color_system=None)
        )
        return text.getvalue()

    def _repr_html_(self) -> str:
        return notebook_html(self._analysis)
