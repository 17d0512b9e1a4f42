"""How a claim is decided: it is split into parts, and each part into comparisons with a test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from brittle.analysis.power import shortfall
from brittle.analysis.statistics import ALPHA, Difference, holm

SUPPORTED, CONTRADICTED, UNDECIDED = "supported", "contradicted", "not decided"
UNTESTED = "untested"  # nothing was compared, whereas an undecided claim has results that are open
POINTS = "points"
RULE = (
    "Each claim is split into parts, and each part into comparisons between two families' means, "
    "on the images that all their models get right when clean. A group's seeds count as random, "
    "as the images do. A part is supported if every comparison goes its way at the 5% level, with "
    "Holm's correction over the claim, and contradicted if any goes the other way. A claim is "
    "supported if all its parts are, contradicted if any is, and untested if none could be "
    "compared. Each effect has its 95% interval, and is positive if it goes the claim's way."
)


class Comparison(NamedTuple):
    measure: str
    result: Difference  # positive if the evidence is for the claim
    unit: str = POINTS  # a difference in points is held as a share
    of_groups: bool = False  # else it says nothing of other checkpoints of the same kind
    counts: str = "images"  # what its n is of

    @property
    def effect(self) -> tuple[float, float, float]:
        """The difference and the ends of its interval, in its unit."""
        result, factor = self.result, 100 if self.unit == POINTS else 1
        return factor * result.difference, factor * result.low, factor * result.high

    def __str__(self) -> str:
        digits = 1 if self.unit in (POINTS, "queries") else 3
        value, low, high = (f"{number:+z.{digits}f}" for number in self.effect)
        return f"{self.measure} {value} {self.unit} ({low} to {high})"


class Part(NamedTuple):
    title: str
    families: Sequence[str]
    comparisons: Sequence[Comparison]
    # What it still needs if its families met its study, and yet nothing could be compared.
    needs: str = "images that all its models get right"
    missing: Sequence[str] = ()  # whatever keeps it open, however its comparisons came out


@dataclass(frozen=True)
class PartFinding:
    title: str
    verdict: str
    comparisons: Sequence[Comparison]
    p_adjusted: Sequence[float]
    missing: Sequence[str]

    @property
    def about(self) -> str:
        return "groups" if all(c.of_groups for c in self.comparisons) else "these checkpoints"

    def __str__(self) -> str:
        scope = "" if self.verdict == UNDECIDED or self.about == "groups" else f" for {self.about}"
        effects = "; ".join(map(str, self.comparisons))
        lacks = f" It is open because {'; '.join(self.missing)}." if self.missing else ""
        return f"{self.title}: {self.verdict}{scope}. Measured: {effects}.{lacks}"


@dataclass(frozen=True)
class Finding:
    claim: str
    parts: list[PartFinding]

    @property
    def verdict(self) -> str:
        verdicts = {part.verdict for part in self.parts}
        if CONTRADICTED in verdicts:
            return CONTRADICTED
        return verdicts.pop() if len(verdicts) == 1 else UNDECIDED

    @property
    def by_part(self) -> str:
        """How many of its parts have each verdict, unless they all have the same."""
        verdicts = [part.verdict for part in self.parts]
        return f"of its {len(verdicts)} parts, {tally(verdicts)}" if len({*verdicts}) > 1 else ""

    @property
    def evidence(self) -> list[str]:
        """A line for each part that was tested, and one for all the others."""
        lines = [str(part) for part in self.parts if part.comparisons]
        if untested := [part for part in self.parts if not part.comparisons]:
            which = f"{len(untested)} of its {len(self.parts)} parts not" if lines else "Not"
            missing = dict.fromkeys(text for part in untested for text in part.missing)
            lines.append(f"{which} tested: {'; '.join(missing)}.")
        return lines


def tally(verdicts: Sequence[str]) -> str:
    order = SUPPORTED, CONTRADICTED, UNDECIDED, UNTESTED
    return ", ".join(f"{verdicts.count(each)} {each}" for each in order if each in verdicts)


def decide(claim: str, parts: Sequence[Part]) -> Finding:
    p_values = [comparison.result.p for part in parts for comparison in part.comparisons]
    adjusted = iter(holm(p_values))
    found = [_decided(p, [next(adjusted) for _ in p.comparisons], len(p_values)) for p in parts]
    return Finding(claim, found)


def _decided(part: Part, p_adjusted: Sequence[float], tests: int) -> PartFinding:
    tested = list(zip(part.comparisons, p_adjusted, strict=True))
    clear = [comparison for comparison, p in tested if p < ALPHA]
    verdict, missing = UNDECIDED, list(part.missing)
    if not tested:
        verdict, missing = UNTESTED, missing or [f"it needs {part.needs}"]
    elif not missing and any(comparison.result.direction < 0 for comparison in clear):
        verdict = CONTRADICTED
    elif not missing and len(clear) == len(tested):
        verdict = SUPPORTED
    else:
        missing += _shortfalls([comparison for comparison, p in tested if p >= ALPHA], tests)
    return PartFinding(part.title, verdict, part.comparisons, p_adjusted, missing)


def _shortfalls(unclear: Sequence[Comparison], tests: int) -> Iterator[str]:
    for comparison in unclear:
        needed = shortfall(comparison.result, tests, comparison.counts)
        yield f"{comparison.measure} would take {needed} to tell"
