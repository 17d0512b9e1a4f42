"""`brittle check`: whether a run's models are accurate enough, and no worse than before."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from brittle.analysis.gate import baseline, thresholds
from brittle.analysis.gate.checks import Check, MissingResults
from brittle.analysis.gate.distrust import is_fit, trust_checks
from brittle.analysis.gate.points import Run, in_slice, on_more_images, open_run, select
from brittle.analysis.gate.rules import Rule
from brittle.analysis.looks import at_look
from brittle.core.errors import BrittleError, did_you_mean


def check_run(folder: Path, rules: Sequence[Rule]) -> list[Check]:
    """Apply each rule. A rule fails if the results that it is about are missing."""
    opened = cache(open_run)
    checks: list[Check] = []
    for rule in rules:
        try:
            for check in _apply(rule, opened(folder), opened):
                checks.append(check)  # one by one, to keep those before a missing result
        except MissingResults as error:
            checks.append(Check(result="fail", reason="missing", text=str(error)))
    return list(dict.fromkeys(checks))


def _apply(rule: Rule, run: Run, opened: Callable[[Path], Run]) -> Iterator[Check]:
    for name in rule.model:
        if name not in run.names:
            raise BrittleError(f"The run has no model {name!r}.{did_you_mean(name, run.names)}")
    if rule.min_accuracy is not None:
        points = select(run, rule, [rule.study])
        yield from trust_checks(run, points, rule.allow)
        points = [point for point in points if is_fit(run, point, rule.allow)]
        for point in (*points, *on_more_images(run, points)):
            if is_fit(run, point, rule.allow):
                narrowed = in_slice(point, run, rule.slice)
                with at_look(run.analysis.look):
                    check = thresholds.min_accuracy(narrowed, rule.min_accuracy, rule.confident)
                yield check
    if rule.against:
        yield from _against(rule, run, opened(rule.against))


def _against(rule: Rule, run: Run, old: Run) -> Iterator[Check]:
    points = select(run, rule, baseline.studies(rule, run, old))
    yield from trust_checks(run, points, rule.allow)
    pairs, warnings = baseline.paired(points, run, old, rule)
    yield from warnings
    if old.folder.samefile(run.folder):
        yield Check(result="warn", text="The run is set against itself, so nothing can fall.")
    yield from baseline.unmatched(pairs, old, rule)
    yield from trust_checks(old, [before for _, before in pairs], rule.allow, f"In {old.folder}: ")
    for now, before in pairs:
        if is_fit(run, now, rule.allow) and is_fit(old, before, rule.allow):
            now, before = (in_slice(point, run, rule.slice) for point in (now, before))
            # Either run's looks may have chosen how many images the two share.
            with at_look(max(run.analysis.look, old.analysis.look)):
                check = thresholds.max_drop(now, before, rule.max_drop, rule.confident, old.folder)
            yield check
