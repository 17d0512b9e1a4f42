"""Writes the checks as lines for a log, as JSON, and as Markdown for a pull request."""

import json
import re
from collections.abc import Iterator

from brittle.analysis.gate.checks import Check, all_pass
from brittle.core.naming import printable

RESULTS = {"pass": "pass", "fail": "FAIL", "warn": "warn"}
REASONS = {
    "worse": "the model is worse",
    "too_few_images": "too few images",
    "missing": "results are missing",
    "distrusted": "results are distrusted",
    "misplaced": "a rule is in the wrong place",
}


def as_lines(checks: list[Check]) -> str:
    return "\n".join(f"{RESULTS[check.result]}  {_one_line(check.text)}" for check in checks)


def as_json(checks: list[Check]) -> str:
    listed = [check.model_dump(by_alias=True) for check in checks]
    return json.dumps({"passed": all_pass(checks), "checks": listed}, indent=2, allow_nan=False)


def as_markdown(checks: list[Check]) -> str:
    failures = [check for check in checks if check.result == "fail"]
    reasons = dict.fromkeys(REASONS[check.reason] for check in failures if check.reason)
    title = f"failed: {'; '.join(reasons) or 'an error'}" if failures else "passed"
    ordered = sorted(checks, key=lambda check: check.result != "fail")
    numbers = [check for check in ordered if check.value is not None]
    others = [
        f"- {_result(check)}: {_code(check.text)}" for check in ordered if check.value is None
    ]
    blocks = [[f"### Brittle's check {title}"], others, list(_table(numbers)) if numbers else []]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _table(checks: list[Check]) -> Iterator[str]:
    yield "| Result | Checked | Value (95% interval) | Required | Images | Note |"
    yield "|:--|:--|--:|--:|--:|:--|"
    for check in checks:
        form, unit = ("{:.1f}", "%") if check.metric == "accuracy" else ("{:+.1f}", " points")
        value, low, high, required = (
            form.format(100 * (share or 0))
            for share in (check.value, check.low, check.high, check.required)
        )
        note = REASONS[check.reason] if check.reason else ""
        if check.images_needed:
            note += f"; about {check.images_needed:,} would tell"
        cells = [
            _result(check),
            _code(str(check.subject)).replace("|", r"\|"),
            f"{value}{unit} ({low} to {high})",
            f"≥ {required}{unit}",
            f"{check.n:,}",
            note,
        ]
        yield f"| {' | '.join(cells)} |"


def _result(check: Check) -> str:
    return "**FAIL**" if check.result == "fail" else check.result


def _code(text: str) -> str:
    """A code span, since a forge links @names, #numbers and addresses even when escaped."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {_one_line(text)} {fence}"


def _one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))
