"""What each study shows. The page, the terminal and the files all draw on this one list."""

from dataclasses import dataclass, field
from functools import partial

from brittle.report import figures, tables
from brittle.report.analysis import Analysis
from brittle.report.curves import Curve
from brittle.report.formats import Table


@dataclass(frozen=True)
class Section:
    key: str
    heading: str
    text: str
    tables: list[Table]
    drawings: dict[str, figures.Drawing] = field(default_factory=dict)  # by their files' name


def sections(analysis: Analysis) -> list[Section]:
    return [_section(analysis, curve) for curve in analysis.curves]


def _section(analysis: Analysis, curve: Curve) -> Section:
    key, kind = curve.about.key, curve.about.kind
    section = Section(key, curve.heading, curve.about.method, [tables.accuracy(analysis, curve)])
    if kind == "radius":
        section.drawings[key] = partial(figures.accuracy_against_radius, analysis, curve)
    if curve.distances:
        section.tables.append(tables.distances(analysis, curve))
        section.drawings[f"{key}-distances"] = partial(figures.whole_curve, analysis, curve)
    if any(curve is headline for headline in analysis.headlines):
        section.tables.append(tables.tallies(analysis, curve))
    if kind == "classwise":
        for index, radius in enumerate(curve.radii):
            name = f"{key}-{index}" if index else key
            section.tables.extend(tables.by_class(analysis, curve, radius, name))
            section.drawings[name] = partial(figures.ranked_classes, analysis, curve, radius)
    if len(analysis.values(curve, "png_survival")):
        section.tables.append(tables.png_survival(analysis, curve))
    return section
