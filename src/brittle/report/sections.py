"""What each study shows. The page, the terminal and the files all draw on this one list."""

from dataclasses import replace
from functools import partial

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import WORST_CASE, Curve
from brittle.analysis.trust import Result
from brittle.core.records import UNION
from brittle.report import figures, tables
from brittle.report.conditions import conditions_section, corruptions_section, named_sections
from brittle.report.formats import Section, why_withheld
from brittle.report.frequencies import filters_section, fourier_section, spectra_section
from brittle.report.matrices import matrix_section
from brittle.report.proofs import proofs_section

GRID_SECTIONS = {
    "conditions": conditions_section,
    "transfer": matrix_section,
    "universal": matrix_section,
    "corruptions": corruptions_section,
    "frequency": filters_section,
    "fourier": fourier_section,
}


def sections(analysis: Analysis) -> list[Section]:
    """A section for each study. Groups come first in it, and members' tables are collapsed."""
    each = _sections(analysis)
    if not analysis.groups.named:
        return list(each.values())
    of_groups = _sections(analysis.by_group)
    return [_joined(of_groups[key], its) if key in of_groups else its for key, its in each.items()]


def _joined(groups: Section, members: Section) -> Section:
    first = [
        replace(
            table,
            name=f"{table.name}-groups",
            caption=f"{table.caption}, by group (± the deviation over its members)",
            corner=table.corner.replace("Model", "Group"),
        )
        for table in groups.tables
    ]
    rest = [replace(table, layout="collapsed") for table in members.tables]
    return replace(groups, tables=first + rest)


def mistakes_section(analysis: Analysis) -> list[Section]:
    """The section on what each class is mistaken for, if there is anything to show."""
    shown = [
        table for attacked in (False, True) for table in tables.mistaken_for(analysis, attacked)
    ]
    text = "Under attack, each image that is right when clean counts once, by its closest example."
    section = Section("mistakes", "What classes are mistaken for", text, shown, folded=True)
    return [section] if shown and analysis.has_clean else []


def _sections(analysis: Analysis) -> dict[str, Section]:
    curves = sorted(
        analysis.curves, key=lambda curve: curve.description.study not in (WORST_CASE, UNION)
    )
    shown: list[tuple[Result, Section]] = [
        (c, proofs_section(analysis, c)) for c in analysis.proofs
    ]
    shown += [(curve, _section(analysis, curve)) for curve in curves]
    grids = [grid for grid in analysis.grids if not grid.description.condition]
    shown += [(grid, GRID_SECTIONS[grid.description.kind](analysis, grid)) for grid in grids]
    shown += [(each, spectra_section(analysis, each)) for each in analysis.spectra if each.models]
    each = [_with_causes(section, analysis, result) for result, section in shown]
    return {section.key: section for section in (*named_sections(analysis), *each)}


def _with_causes(section: Section, analysis: Analysis, result: Result) -> Section:
    """Say in each table and figure what it withholds, since their files get copied alone."""
    causes = analysis.withheld(result)
    for name in analysis.members.keys() - causes.keys():  # of the examples made on itself
        if failures := analysis.trust.causes(result.description, [name], name):
            causes[name] = " ".join(failure.cause for failure in failures)
    text = why_withheld({name: causes[name] for name in analysis.members if name in causes})
    shown = [replace(table, withheld=text) for table in section.tables]
    return replace(section, tables=shown, withheld=text)


def _section(analysis: Analysis, curve: Curve) -> Section:
    key, kind = curve.description.key, curve.description.kind
    section = Section(
        key, curve.heading, curve.description.method, [tables.accuracy(analysis, curve)]
    )
    if curve.description.study == WORST_CASE:
        section.tables[0] = replace(section.tables[0], repeats=True)
    if len(analysis.values(curve, "hit_rate")):
        section.tables.insert(0, tables.hit_rates(analysis, curve))
    if kind == "radius":
        section.drawings[key] = partial(figures.accuracy_against_radius, analysis, curve)
    if len(analysis.values(curve, "accuracy_by_effort")):
        section.drawings[f"{key}-convergence"] = partial(figures.against_passes, analysis, curve)
    if curve.distances:
        section.tables.append(tables.distances(analysis, curve))
        section.drawings[f"{key}-distances"] = partial(figures.whole_curve, analysis, curve)
    if curve.description.counted:
        section.tables.append(tables.queries(analysis, curve))
        for metric in ("fooled_by_queries", "median_distance_by_queries"):
            if len(analysis.values(curve, metric)):
                draw = partial(figures.against_queries, analysis, curve, metric)
                section.drawings[f"{key}-{metric}"] = draw
    if curve.description.study == WORST_CASE and not analysis.of_groups:
        section.tables.append(tables.attack_counts(analysis, curve))
    if kind == "classwise":
        for index, radius in enumerate(curve.radii):
            name = f"{key}-{index}" if index else key
            section.tables.extend(tables.by_class(analysis, curve, radius, name))
            section.drawings[name] = partial(figures.ranked_classes, analysis, curve, radius)
    if len(analysis.values(curve, "png_survival")):
        section.tables.append(tables.png_survival(analysis, curve))
    # The scorecard has the clean figures, and the worst case draws the curve for all the attacks.
    is_shown = curve.description.study == WORST_CASE or kind == "classwise"
    is_repeated = kind == "radius" and not (is_shown or curve.description.is_control)
    return replace(section, folded=not is_shown, only_as_files=(key,) if is_repeated else ())
