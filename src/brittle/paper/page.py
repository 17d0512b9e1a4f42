"""The reproduction as people read it: on the page, in files and in the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from brittle.analysis.notes import merged
from brittle.core.naming import printable
from brittle.paper import agreement
from brittle.paper.claims import findings
from brittle.paper.evidence import IMAGENET, IMAGENET_C, Evidence
from brittle.paper.families import FAMILIES, Families
from brittle.paper.hypotheses import RULE, Finding, tally
from brittle.paper.one_recipe import SMALL_MODELS
from brittle.paper.plot import against_the_paper
from brittle.paper.published import names_in_run, side_by_side, why_not_run
from brittle.paper.tables import (
    cell_name,
    measured_sections,
    measured_text,
    not_run_sections,
)
from brittle.report import formats
from brittle.report.figures import Styles, model_styles
from brittle.report.formats import Drawing, Section
from brittle.report.page import render_page, run_context, write_sections, write_values
from brittle.report.scorecard import scorecard_table
from brittle.report.sections import sections
from brittle.report.terminal import print_notes, print_table
from brittle.store.manifest import Note
from brittle.store.run import RunStore

WITH_A_FIGURE = ("classwise", "frequency", "corruptions", "universal")  # in the paper
PART_COLUMNS = ["number", "part", "verdict", "missing", "about", "measure", "effect", "low", "high"]
PART_COLUMNS += ["unit", "n", "n_of", "p_adjusted"]


@dataclass(frozen=True)
class Reproduction:
    evidence: Evidence
    values: pd.DataFrame
    findings: list[Finding]


def reproduce(evidence: Evidence) -> Reproduction:
    values = side_by_side(evidence)
    if evidence.record.one_recipe:  # only the toy's table is about anything that it runs
        values = values[(values.study == "toy") & values.value.notna()]
    return Reproduction(evidence, values, list(findings(evidence)))


def write_paper(paper: Reproduction, store: RunStore) -> None:
    evidence, found, write = paper.evidence, paper.findings, store.files.write
    write("paper.csv", formats.csv(paper.values).encode())
    claims = [(n, f.claim, f.verdict, " ".join(f.evidence)) for n, f in enumerate(found, 1)]
    table = pd.DataFrame(claims, columns=["number", "claim", "verdict", "evidence"])
    write("claims.csv", formats.csv(table).encode())
    write("claim_parts.csv", formats.csv(_parts(found)).encode())

    context: dict[str, Any] = {"model_styles": model_styles(evidence.models), "sections": []}
    context |= dict.fromkeys(("groups", "rankings"), ())
    if evidence.main:
        write_values(evidence.main, store)
        context = run_context(evidence.main)
    if not evidence.record.one_recipe:  # the page asks whether values agree, not who wins
        context["rankings"] = ()
    styles = _with_the_papers_names(context["model_styles"], evidence)
    tables = [*measured_sections(paper.values), *not_run_sections(paper.values)]
    studies = _study_sections(evidence, context["sections"])
    context |= {
        "answer": _answer(paper),
        "differing": list(_differing(paper.values)),
        "agreement_rule": agreement.RULE if paper.values.agrees.count() else "",
        "paper_tables": tables,
        "findings": found,
        "claims_rule": f"{_families(evidence)} {RULE}",
        "one_recipe": evidence.record.one_recipe,
        "notes": merged(_notes(paper)),
        "model_styles": styles,
        "sections": studies,
        "pictures": write_sections([_plot(paper.values, styles), *tables, *studies], store),
    }
    write("report.html", render_page("paper.html", context).encode())


def print_paper(paper: Reproduction, console: Console) -> None:
    for section in measured_sections(paper.values):
        for table in section.tables:
            is_wide = section.key == "table-1"
            print_table(replace(table, layout="transposed") if is_wide else table, console)
    if paper.evidence.record.one_recipe and paper.evidence.main:
        print_table(scorecard_table(paper.evidence.main), console)
    not_run = [Note(text=text)] if (text := why_not_run(paper.values)) else []
    print_notes([*not_run, *_notes(paper)], console)
    for number, finding in enumerate(paper.findings, 1):
        line = Text.assemble(f"{number}. {finding.claim}: ", (finding.verdict, "bold"))
        console.print(line, soft_wrap=True)
        for text in finding.evidence:
            console.print(Text(f"   {printable(text)}"), soft_wrap=True)
    headline, *details = _answer(paper)
    console.print(Text(f"\n{headline}", "bold"), soft_wrap=True)
    for text in (*details, *_differing(paper.values)):
        console.print(Text(text), soft_wrap=True)


def _answer(paper: Reproduction) -> list[str]:
    """The headline, and the sentences that go under it."""
    if paper.evidence.record.one_recipe:
        return [_claims_tally(paper), SMALL_MODELS]
    values = paper.values
    return [agreement.headline(values), *agreement.details(values), _claims_tally(paper)]


def _claims_tally(paper: Reproduction) -> str:
    verdicts = [finding.verdict for finding in paper.findings]
    return f"The paper's {len(verdicts)} claims on this run: {tally(verdicts)}."


def _differing(values: pd.DataFrame) -> Iterator[str]:
    for row in values[~values.agrees.fillna(True)].itertuples():
        yield f"{cell_name(row)} differs: it is {measured_text(row)}."


def _with_the_papers_names(styles: Styles, evidence: Evidence) -> Styles:
    """Give a model the same colour under the paper's name as under the run's."""
    styles = model_styles(evidence.models) | styles
    return styles | {title: styles[name] for title, name in names_in_run(evidence).items()}


def _plot(values: pd.DataFrame, styles: Styles) -> Section:
    """The figure leaves out the toy, whose networks are not the paper's."""
    shown = values[values.value.notna() & (values.study != "toy")]
    drawings: dict[str, Drawing] = {"paper": partial(against_the_paper, shown, styles)}
    return Section("paper", "", "", [], drawings if len(shown) else {})


def _study_sections(evidence: Evidence, of_main_run: list[Section]) -> list[Section]:
    """The studies' own sections. Only those that the paper has a figure of are open."""
    shown = [
        section
        if evidence.record.one_recipe or section.key.startswith(WITH_A_FIGURE)
        else replace(section, folded=True)
        for section in of_main_run
    ]
    for folder, run in ((IMAGENET, evidence.imagenet), (IMAGENET_C, evidence.imagenet_c)):
        taken = {section.key for section in shown}
        for section in sections(run) if run else ():
            if section.key.startswith(("classwise", "corruptions")):
                shown.append(section.prefixed(folder) if section.key in taken else section)
    return [*shown, evidence.toy.section()] if evidence.toy else shown


def _parts(found: list[Finding]) -> pd.DataFrame:
    """A row for each comparison, and one for each part that has none."""
    rows: list[tuple[Any, ...]] = []
    for number, finding in enumerate(found, 1):
        for part in finding.parts:
            start = number, part.title, part.verdict, "; ".join(part.missing)
            rows += [
                (*start, part.about, c.measure, *c.effect, c.unit, c.result.n, c.counts, p)
                for c, p in zip(part.comparisons, part.p_adjusted, strict=True)
            ] or [(*start, *[None] * (len(PART_COLUMNS) - len(start)))]
    return pd.DataFrame(rows, columns=PART_COLUMNS).astype({"n": "Int64"})


def _families(evidence: Evidence) -> str:
    each = [Families(run) for run in evidence.runs]
    named = {
        title: ", ".join({model: None for found in each for model in found.members[family]})
        for family, title in FAMILIES.items()
    }
    return " ".join(f"{title}: {models or 'none'}." for title, models in named.items())


def _notes(paper: Reproduction) -> Iterator[Note]:
    evidence, values = paper.evidence, paper.values
    for name, reason in evidence.record.unavailable.items():
        if name not in evidence.models:
            yield Note(text=f"Not run. {reason}")
    ran = values.value.notna()
    if departures := list(filter(None, values.note[ran].str.split("; ").explode().unique())):
        yield Note(text=f"Among the values marked *: {'; '.join(departures)}.")
    families = {n: m.family for run in evidence.runs for n, m in run.manifest.models.items()}
    for name, family in families.items():
        if not family:
            yield Note(text="It is in no claim. Give its 'family' in its options.", model=name)
    for note in {str(note): note for run in evidence.runs for note in run.notes}.values():
        # The paper's values are those of its own attacks, however weak they are.
        if note.gap != "weak_attacks" or evidence.record.one_recipe:
            yield note
