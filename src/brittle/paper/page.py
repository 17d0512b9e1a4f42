"""The reproduction as people read it: on the page, in files and in the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from rich.console import Console
from rich.text import Text

from brittle.core.naming import printable
from brittle.paper.claims import findings
from brittle.paper.evidence import IMAGENET, IMAGENET_C, Evidence
from brittle.paper.families import FAMILIES, Families
from brittle.paper.hypotheses import RULE, Finding
from brittle.paper.one_recipe import SMALL_MODELS
from brittle.paper.published import NOT_RUN, side_by_side
from brittle.report import formats
from brittle.report.figures import model_styles
from brittle.report.formats import BLANK, Cell, Section, Table
from brittle.report.page import render_page, run_context, write_sections, write_values
from brittle.report.scorecard import scorecard_table
from brittle.report.sections import sections
from brittle.report.terminal import print_notes, print_table
from brittle.store.manifest import Note
from brittle.store.run import RunStore

TITLES = {
    1: "White-box attacks",
    2: "The Boundary attack",
    3: "Bandits",
    4: "Transfer",
    5: "The toy experiment",
    6: "ImageNet-C",
    7: "Universal perturbations",
}
READING = (
    "Each cell has this run's value, then its 95% interval and n, the paper's value, and the "
    "difference. The notes say why a cell is not run, or how one marked * departs from the paper."
)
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
    shown = [
        Section(f"table-{n}", f"Table {n}: {TITLES[n]}", READING, list(_tables(rows)))
        for n, rows in paper.values.groupby("table")
    ]
    context: dict[str, Any] = {"model_styles": model_styles(evidence.models)}
    context |= dict.fromkeys(("groups", "rankings", "differences", "gallery"), ())
    if evidence.main:
        write_values(evidence.main, store)
        context = run_context(evidence.main)
        shown += context["sections"]
    for folder, run in ((IMAGENET, evidence.imagenet), (IMAGENET_C, evidence.imagenet_c)):
        taken = {section.key for section in shown}
        for section in sections(run) if run else ():
            if section.key.startswith(("classwise", "corruptions")):
                shown.append(section.prefixed(folder) if section.key in taken else section)
    if evidence.toy:
        shown.append(evidence.toy.section())
    context |= {
        "findings": found,
        "headline": _headline(paper),
        "scope": SMALL_MODELS * evidence.record.one_recipe,
        "rule": f"{_families(evidence)} {RULE}",
        "notes": list(_notes(paper)),
        "sections": shown,
        "pictures": write_sections(shown, store),
    }
    write("report.html", render_page("paper.html", context).encode())


def print_paper(paper: Reproduction, console: Console) -> None:
    for _, rows in paper.values.dropna(subset="value").groupby("table"):
        for table in _tables(rows):
            print_table(table, console)
    if paper.evidence.record.one_recipe and paper.evidence.main:
        print_table(scorecard_table(paper.evidence.main), console)
    print_notes(_notes(paper), console)
    for number, finding in enumerate(paper.findings, 1):
        line = Text.assemble(f"{number}. {finding.claim}: ", (finding.verdict, "bold"))
        console.print(line, soft_wrap=True)
        for text in finding.evidence:
            console.print(Text(f"   {printable(text)}"), soft_wrap=True)
    console.print(Text(f"\n{_headline(paper)}", "bold"), soft_wrap=True)
    if paper.evidence.record.one_recipe:
        console.print(SMALL_MODELS, soft_wrap=True)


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


def _headline(paper: Reproduction) -> str:
    counts = pd.Series([finding.verdict for finding in paper.findings]).value_counts(sort=False)
    told = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return f"The paper's {len(paper.findings)} claims on this run: {told}."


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
    if len(reasons := values.note[~ran].str.removeprefix(f"{NOT_RUN}: ").unique()):
        yield Note(text=f"{(~ran).sum()} of {len(ran)} values were not run: {'; '.join(reasons)}.")
    if departures := list(filter(None, values.note[ran].str.split("; ").explode().unique())):
        yield Note(text=f"Among the values marked *: {'; '.join(departures)}.")
    families = {n: m.family for run in evidence.runs for n, m in run.manifest.models.items()}
    for name, family in families.items():
        if not family:
            yield Note(text="It is in no claim. Give its 'family' in its options.", model=name)
    yield from {str(note): note for run in evidence.runs for note in run.notes}.values()


def _tables(values: pd.DataFrame) -> Iterator[Table]:
    for (number, study), rows in values.groupby(["table", "study"], sort=False):
        conditions = rows.condition.str.removeprefix("eps=")
        caption = f"Table {number}, {study}"
        if rows.source.any():
            down, across, corner = rows.source, rows.model, "Source"
            caption += f": {rows.metric.iloc[0]} at {conditions.iloc[0]}, by target"
        else:
            down, across, corner = rows.model, (rows.metric + " " + conditions).str.strip(), "Model"
        cells = {(d, a): _cell(r) for d, a, r in zip(down, across, rows.itertuples(), strict=True)}
        columns = list(across.unique())
        table = {name: [cells.get((name, c), BLANK) for c in columns] for name in down.unique()}
        shown = Table(f"{study}-paper", caption, columns, table, corner)
        not_run = replace(shown, caption=f"{caption}: not run", layout="collapsed")
        yield shown if rows.value.notna().any() else not_run


def _cell(row: Any) -> Cell:
    if pd.isna(row.value):
        return Cell(NOT_RUN, f"paper {row.published:g}")
    digits = 3 if row.metric == "mean L2" and row.published < 10 else 1
    value, low, high = (f"{number:.{digits}f}" for number in (row.value, row.low, row.high))
    return Cell(
        f"{value}*" if row.note else value,
        f"{low}–{high}, n = {row.n}; paper {row.published:g}, {row.difference:+z.{digits}f}",
    )
