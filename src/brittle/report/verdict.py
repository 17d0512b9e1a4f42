"""The answer in plain words: which model breaks first, and how sure that is."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

from brittle.radii import NORM_NAMES, format_radius
from brittle.report.analysis import Analysis
from brittle.report.comparisons import UNDECIDED
from brittle.report.curves import Curve


@dataclass(frozen=True)
class Verdict:
    headline: str
    basis: str
    standings: list[tuple[str, str]]  # model and figure, weakest first
    pairs: list[str]


def verdicts(analysis: Analysis) -> list[Verdict]:
    """One for each norm, or one on clean accuracy if no attack ran."""
    return [_verdict(analysis, curve) for curve in analysis.headlines or [analysis.clean]]


def _verdict(analysis: Analysis, curve: Curve) -> Verdict:
    attacked = curve is not analysis.clean
    metric = "mean_accuracy" if attacked else "accuracy"
    values = analysis.values(curve, metric).sort_values("value", kind="stable")
    models = list(values.model)
    tests = {
        frozenset((t.model_a, t.model_b)): t for t in analysis.tests(curve, metric).itertuples()
    }
    beats = {
        (test.better, loser)
        for pair, test in tests.items()
        if test.better != UNDECIDED
        for loser in pair - {test.better}
    }

    if len(models) == 1:
        headline = _alone(analysis, curve, models[0])
    else:
        headline = _ranking(models, beats, attacked)
    basis = "Clean accuracy; no attack has run."
    if attacked:
        low, high = (format_radius(curve.radii[end], curve.norm) for end in (0, -1))
        span = f"averaged over {len(curve.radii)} radii from {low} to" if low != high else "at"
        norm = NORM_NAMES[curve.norm]
        basis = f"Accuracy under the worst {norm} attack on each image, {span} {high}."
    standings = [(row.model, _figure(row)) for row in values.itertuples()]
    pairs = [
        _pair(a, b, tests.get(frozenset((a, b))), curve, analysis.manifest.data.kind == "sample")
        for a, b in combinations(models, 2)
    ]
    return Verdict(headline, basis, standings, pairs)


def _figure(row: Any) -> str:
    if not row.n:
        return "no verdict on any image"
    return f"{row.value:.1%} (95% interval {row.low:.1%} to {row.high:.1%}, n = {row.n})"


def _alone(analysis: Analysis, curve: Curve, model: str) -> str:
    clean = analysis.values(analysis.clean, "accuracy").set_index("model").value[model]
    text = f"{model} is right on {clean:.1%} of clean images"
    known = analysis.values(curve, "accuracy").dropna(subset="value")
    if curve is analysis.clean or known.empty:
        return f"{text}."
    halved = known[known.value <= clean / 2]
    row = halved.iloc[0] if len(halved) else known.iloc[-1]
    return f"{text}, and on {row.value:.1%} at a radius of {format_radius(row.eps, curve.norm)}."


def _ranking(models: list[str], beats: set[tuple[str, str]], attacked: bool) -> str:
    first, last = (
        ("breaks first", "holds longest") if attacked else ("is least accurate", "is most accurate")
    )
    weakest = [m for m in models if all((other, m) in beats for other in models if other != m)]
    strongest = [m for m in models if all((m, other) in beats for other in models if other != m)]
    text = f"{weakest[0]} {first}." if weakest else f"Cannot tell which model {first}."
    return f"{text} {strongest[0]} {last}." if strongest else text


def _pair(a: str, b: str, test: Any, curve: Curve, sample: bool) -> str:
    if test is None:
        alike = curve.attacks[a] == curve.attacks[b]
        reason = "they share no judged image" if alike else "they didn't meet the same attacks"
        return f"{a} against {b}: cannot tell, since {reason}."
    if sample:
        return f"{a} against {b}: cannot tell from the built-in sample."
    sign = 1 if test.difference >= 0 else -1
    ahead, behind = (test.model_a, test.model_b)[::sign]
    low, high = sorted((100 * sign * test.low, 100 * sign * test.high))
    p = "p < 0.001" if test.p_adjusted < 0.001 else f"p = {test.p_adjusted:.2g}"
    detail = f"{low:.1f} to {high:.1f}; corrected {p}, n = {test.n}"
    gap = f"{100 * abs(test.difference):.1f} points ({detail})"
    if test.better == UNDECIDED:
        return f"{ahead} against {behind}: cannot tell. A gap of {gap} could be chance."
    return f"{ahead} is ahead of {behind} by {gap}."
