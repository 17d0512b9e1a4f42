"""The table of every check of every model, for a reviewer."""

from brittle.analysis.analyse import Analysis
from brittle.analysis.notes import remedies
from brittle.analysis.trust import FAILED, PASSED, REMEDIED, Finding
from brittle.report.formats import Cell, Section, Table

LONG = 40  # rows
READING = (
    "Each model was checked before any attack, and again on its records. A check that failed, and "
    "has no remedy, withholds the figures that rest on it."
)


def checks_section(analysis: Analysis) -> Section:
    rows = {
        f"{found.model} · {found.check.question}": [Cell(found.check.measured), _outcome(found)]
        for found in analysis.trust.findings
    }
    table = Table(
        "checks",
        f"The checks of each model: {tally(analysis)}",
        ["Measured", "Outcome"],
        rows,
        "Model · check",
        "collapsed" if len(rows) > LONG else "upright",
        in_words=True,
    )
    text = " ".join([READING, *remedies(analysis.manifest)])
    return Section("checks", "Checks", text, [table], folded=True)


def tally(analysis: Analysis) -> str:
    outcomes = [found.outcome for found in analysis.trust.findings]
    kinds = (kind for kind in (PASSED, REMEDIED, FAILED) if kind in outcomes)
    return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in kinds)


def _outcome(found: Finding) -> Cell:
    sequel = {PASSED: "", REMEDIED: found.check.remedy, FAILED: found.setting}[found.outcome]
    outcome = found.outcome.capitalize()
    mark = FAILED if found.outcome == FAILED else ""
    return Cell(f"{outcome}: {sequel}" if sequel else outcome, mark=mark)
