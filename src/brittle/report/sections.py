"""What each study shows. The page, the terminal and the files all draw on this one list."""

from dataclasses import dataclass
from functools import partial

from brittle.report.analysis import Analysis
from brittle.report.figures import Drawing, accuracy_against_radius
from brittle.report.tables import Table, accuracy_table


@dataclass(frozen=True)
class Section:
    key: str
    heading: str
    text: str
    tables: list[Table]
    drawing: Drawing | None = None


def sections(analysis: Analysis) -> list[Section]:
    return [
        Section(
            curve.key,
            curve.heading,
            curve.method,
            [accuracy_table(analysis, curve)],
            partial(accuracy_against_radius, analysis, curve) if curve.norm else None,
        )
        for curve in analysis.curves
    ]
