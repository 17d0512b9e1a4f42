"""Writes a run's derived files: the CSVs, the tables, the figures and report.html."""

from base64 import b64encode
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from brittle.analysis.analyse import Analysis
from brittle.analysis.decision import decide, verdict
from brittle.analysis.failures import failure_table
from brittle.analysis.looks import at_its_look
from brittle.analysis.notes import merged, remedies
from brittle.analysis.ranking import rankings
from brittle.analysis.scorecard import scorecard
from brittle.analysis.slices import slice_table
from brittle.report import formats
from brittle.report.calibration import calibration_section
from brittle.report.checks import checks_section, tally
from brittle.report.failures import failure_cards
from brittle.report.figures import run_styles
from brittle.report.gallery import data_uri, differences, gallery
from brittle.report.methods import methods
from brittle.report.publication import references, results_table
from brittle.report.rendering import render
from brittle.report.scorecard import scorecard_table
from brittle.report.sections import mistakes_section, sections
from brittle.report.slices import slice_sections
from brittle.store.run import RunStore


@at_its_look
def write_report(analysis: Analysis, store: RunStore) -> None:
    write_values(analysis, store)
    context = run_context(analysis)
    context["pictures"] = write_sections(context["sections"], store)
    store.files.write("report.html", render_page("report.html", context).encode())


def write_values(analysis: Analysis, store: RunStore) -> None:
    """Write all that is made from the run, except report.html and its sections' files."""
    texts = {
        "summary.csv": formats.csv(analysis.summary),
        "comparisons.csv": formats.csv(analysis.comparisons),
        "groups.csv": formats.csv(analysis.group_comparisons),
        "scorecard.csv": formats.csv(scorecard(analysis).frame()),
        "slices.csv": formats.csv(slice_table(analysis)),
        "failures.csv": "".join(
            formats.csv(part, not len(part)) for part in failure_table(analysis)
        ),
        "images.html": _images_page(analysis),
        "methods.txt": f"{methods(analysis)}\n",
        "references.bib": references(analysis),
        "tables/scorecard.md": formats.markdown(scorecard_table(analysis)),
        "tables/results.tex": results_table(analysis),
    }
    for name, text in texts.items():
        store.files.write(name, text.encode())


def _images_page(analysis: Analysis) -> str:
    context = {
        "run": analysis.manifest,
        "differences": differences(analysis),
        "gallery": gallery(analysis),
        "model_styles": run_styles(analysis),
    }
    return render_page("images.html", context | failure_cards(analysis))


def write_sections(shown: Iterable[formats.Section], store: RunStore) -> dict[str, str]:
    """Write the tables and the figures, and return each figure for the page."""
    write, pictures = store.files.write, {}
    for section in shown:
        for table in section.tables:
            write(f"tables/{table.name}.md", formats.markdown(table).encode())
            write(f"tables/{table.name}.tex", formats.latex(table).encode())
        for name, drawing in section.drawings.items():
            figure = render(drawing, section.withheld)
            pictures[name] = data_uri(figure.pop("svg"), "svg+xml")
            for kind, content in figure.items():
                write(f"figures/{name}.{kind}", content)
    return pictures


def notebook_html(analysis: Analysis) -> str:
    return render_page("notebook.html", run_context(analysis) | {"verdict": verdict(analysis)})


@at_its_look
def run_context(analysis: Analysis) -> dict[str, Any]:
    by_slice = list(slice_sections(analysis, slice_table(analysis)))
    return {
        "run": analysis.manifest,
        "images": len(analysis.images),
        "groups": analysis.groups.members if analysis.groups.named else {},
        "decision": decide(analysis),
        "rankings": rankings(analysis),
        "scorecard": scorecard_table(analysis),
        "notes": merged(analysis.notes),
        "remedies": list(remedies(analysis.manifest)),
        "checks": tally(analysis),
        "methods": methods(analysis),
        "sections": [
            *by_slice[:1],
            *sections(analysis),
            *by_slice[1:],
            *calibration_section(analysis),
            *mistakes_section(analysis),
            checks_section(analysis),
        ],
        "model_styles": run_styles(analysis),
    }


def render_page(template: str, context: dict[str, Any]) -> str:
    return _templates().get_template(template).render(context)


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("brittle.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    folder = files("brittle.report").joinpath("templates")
    script = "".join(folder.joinpath(name).read_text("utf-8") for name in ("sort.js", "filter.js"))
    digest = b64encode(sha256(script.encode()).digest()).decode()
    templates.globals |= {"script": script, "script_digest": digest}  # the only one that may run
    return templates
