"""Writes a run's derived files: the two CSVs, the tables, the figures and report.html."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from brittle.radii import format_radius
from brittle.report import formats
from brittle.report.analysis import Analysis
from brittle.report.figures import looks, render
from brittle.report.gallery import data_uri, gallery
from brittle.report.sections import sections
from brittle.report.verdict import verdicts
from brittle.store.run import RunStore


def write_report(analysis: Analysis, store: RunStore) -> None:
    write = store.files.write
    write("summary.csv", formats.csv(analysis.summary).encode())
    write("comparisons.csv", formats.csv(analysis.comparisons).encode())
    pictures = {}
    for section in sections(analysis):
        for table in section.tables:
            write(f"tables/{table.name}.md", formats.markdown(table).encode())
            write(f"tables/{table.name}.tex", formats.latex(table).encode())
        for name, drawing in section.drawings.items():
            figure = render(drawing)
            pictures[name] = data_uri(figure.pop("svg"), "svg+xml")
            for kind, content in figure.items():
                write(f"figures/{name}.{kind}", content)
    page = _fill("report.html", analysis, pictures=pictures, gallery=gallery(analysis, store))
    write("report.html", page.encode())


def notebook_html(analysis: Analysis) -> str:
    return _fill("notebook.html", analysis)


def _fill(template: str, analysis: Analysis, **more: Any) -> str:
    return (
        _templates()
        .get_template(template)
        .render(
            run=analysis.manifest,
            images=len(analysis.images),
            verdicts=verdicts(analysis),
            notes=analysis.notes,
            sections=sections(analysis),
            looks=looks(analysis.manifest.models),
            **more,
        )
    )


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("brittle.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["radius"] = format_radius
    return templates
