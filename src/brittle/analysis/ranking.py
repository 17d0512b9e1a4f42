"""The answer in plain words: which model breaks first, and how sure that is."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from brittle.analysis.analyse import Analysis
from brittle.analysis.comparisons import difference_in
from brittle.analysis.curves import Curve, overall
from brittle.analysis.grids import Grid
from brittle.analysis.power import to_tell
from brittle.core.errors import listed, some_of
from brittle.core.radii import NORMS, format_distance, format_radius
from brittle.core.records import UNION

NO_THIRD_SOURCE = "a fair test needs examples that were made on a third {} and shown to both"
ALL_PAIRS = 6  # with more models than this, only neighbours in the order are listed


@dataclass(frozen=True)
class Ranking:
    key: str  # of the study's section
    headline: str
    withheld: list[str]  # a text on each model or group that has no figure here
    advice: list[str]  # the size of the lead, a trade, and what would decide the rest
    basis: str
    standings: list[tuple[str, str]]  # name and figure, weakest first
    pairs: list[str]

    def __str__(self) -> str:
        return " ".join([self.headline, *self.withheld, *self.advice])


class RankingMetric(NamedTuple):
    name: str
    basis: str
    weakest: str
    strongest: str
    under: str = ""  # ends a sentence on a trade with clean accuracy
    show: Callable[[float], str] = "{:.1%}".format
    show_gap: Callable[[float], str] = lambda gap: f"{100 * gap:z.1f}"
    gap_unit: str = " points"


def rankings(analysis: Analysis) -> list[Ranking]:
    """Rank the groups, if there are any, and the models, unless the groups speak for them all."""
    found = [contest.ranking() for contest in headline_contests(analysis)]
    if found and len(counts := analysis.counts) > 1:
        text = (
            f"This verdict rests on only {min(counts)} of the run's {max(counts)} images, those "
            "that every model has finished in every study."
        )
        found[0] = replace(found[0], advice=[*found[0].advice, text])
    return found


def headline_contests(run: Analysis) -> list["Contest"]:
    """One for each ranking of the verdict."""
    analysis = run.headline
    if not analysis.groups.named:
        return _ranked(analysis)
    of_groups = _ranked(analysis.by_group)
    if of_groups and not analysis.groups.alone and len(analysis.groups.members) > 1:
        return of_groups
    return [*of_groups, *_ranked(analysis)]


def _ranked(analysis: Analysis) -> list["Contest"]:
    """Rank in each norm and each grid study, or by clean accuracy if there are none."""
    found = contests(analysis)
    return [c for c in found if c.result is not analysis.clean or len(found) == 1]


def contests(analysis: Analysis) -> list["Contest"]:
    """One for each ranking. Clean accuracy is second, unless there is nothing else."""
    found = [
        Contest(analysis, result, metric)
        for result in analysis.worst_cases + analysis.unions + analysis.grids
        for metric in _metrics(analysis, result)
        if len(overall(analysis.values(result, metric.name), result.description))
    ]
    if analysis.has_clean and analysis.clean.models:
        found.insert(1, _on_clean(analysis))
    return found


def _on_clean(analysis: Analysis) -> "Contest":
    return Contest(analysis, analysis.clean, *_metrics(analysis, analysis.clean))


def _metrics(analysis: Analysis, result: Curve | Grid) -> Iterator[RankingMetric]:
    labelled, norm = analysis.manifest.data.labelled, result.description.norm
    score = "accuracy" if labelled else "agreement with the clean prediction"
    form = "is {} accurate" if labelled else "keeps its clean prediction {} often"
    least, most = form.format("least"), form.format("most")
    if isinstance(result, Grid):
        under = f"under {result.type.under or result.description.title}"
        basis = result.type.basis.replace("accuracy", score)
        if name := result.description.condition:
            under = (
                f"on the test set {name}" if result.is_shifted else f"under the transform {name}"
            )
            basis = f"{score.capitalize()} {under}."
        basis = basis.replace("model", "group") if analysis.of_groups else basis
        yield RankingMetric(result.metric, basis, f"{least} {under}", f"{most} {under}", under)
        return
    if result.description.study == UNION:
        under = "under all the threats together"
        yield RankingMetric(
            "accuracy", result.description.method, f"{least} {under}", f"{most} {under}"
        )
        return
    if not norm:
        yield RankingMetric("accuracy", f"{score.capitalize()} on the clean images.", least, most)
        return
    low, high = (format_radius(result.radii[end], norm) for end in (0, -1))
    span = f"averaged over {len(result.radii)} radii from {low} to" if low != high else "at"
    name = NORMS[norm].title
    basis = f"{score.capitalize()} under the worst {name} attack on each image, {span} {high}."
    yield RankingMetric("mean_accuracy", basis, "breaks first", "holds longest", "under attack")
    if result.distances:
        metric, over = "median", "over the images right when clean" if labelled else "over images"
        if analysis.of_groups:
            metric, over = "mean", "with 0 for a clean error"
        basis = f"The {metric} of the least {name} distance found, {over}."
        show = partial(format_distance, norm=norm)
        first, last = (f"takes the {size} change to fool" for size in ("smallest", "largest"))
        yield RankingMetric(f"{metric}_distance", basis, first, last, "", show, show, "")


class Contest:
    """The models, or the groups, on one metric: their order, and the test of each pair."""

    def __init__(self, analysis: Analysis, result: Curve | Grid, metric: RankingMetric) -> None:
        self.analysis, self.result, self.metric = analysis, result, metric
        self.withheld = analysis.withheld(result)
        values = overall(analysis.values(result, metric.name), result.description)
        values = values[~values.model.isin(self.withheld)]
        self.values = values.sort_values("value", kind="stable", na_position="first")
        self.names: list[str] = list(self.values.model)  # weakest first
        self.noun = analysis.noun
        rows = overall(analysis.tests(result, metric.name), result.description).itertuples()
        self.tests = {frozenset((test.model_a, test.model_b)): test for test in rows}

    def beats(self, winner: str, loser: str) -> bool:
        test = self.tests.get(frozenset((winner, loser)))
        return test is not None and bool(test.better == winner)

    def are_alike(self, names: Sequence[str]) -> bool:
        """Whether there are several, and each is known to be within the margin of every other."""
        tests = [self.tests.get(frozenset(pair)) for pair in combinations(names, 2)]
        return bool(tests) and all(test is not None and test.alike for test in tests)

    @property
    def open_pairs(self) -> int:
        """How many pairs more images could settle. A distance has no margin, so none counts."""
        pairs = (self.tests.get(frozenset(pair)) for pair in combinations(self.names, 2))
        in_points = bool(self.metric.gap_unit)
        return sum(in_points and test is not None and test.is_open for test in pairs)

    @property
    def margin(self) -> str:
        looks = self.analysis.manifest.looks
        points = 100 * looks.margin if looks else 0
        return "1 point" if points == 1 else f"{points:g} points"

    def test(self, a: str, b: str) -> Any:
        return self.tests[frozenset((a, b))]

    def gap(self, a: str, b: str) -> str:
        """The size of the gap between these two, with its interval."""
        test, show = self.test(a, b), self.metric.show_gap
        low, high = sorted(math.copysign(1, test.difference) * end for end in (test.low, test.high))
        return f"{show(abs(test.difference))}{self.metric.gap_unit} ({show(low)} to {show(high)})"

    @property
    def where(self) -> str:
        """What it measures, as the end of a sentence."""
        description = self.result.description
        if description.study == UNION:
            return "under all the threats together"
        if not (description.norm and isinstance(self.result, Curve)):
            return self.metric.under or "on clean images"
        norm = NORMS[description.norm].title
        if not self.metric.under:
            return f"in the least {norm} change that fools it"
        return f"under {norm} attacks" if len(self.analysis.norms) > 1 else self.metric.under

    def ranking(self) -> Ranking:
        if len(self.names) > 1:
            headline = self._headline()
        elif self.names:
            headline = self._alone()
        else:
            headline = f"There is no figure to publish for {self.result.description.heading}."
        if self.result.description.norm and len(self.analysis.norms) > 1:
            headline = f"{NORMS[self.result.description.norm].title}: {headline}"
        if self.analysis.groups.named and not self.analysis.of_groups:
            headline = f"As single models: {headline}"
        withheld = [f"{name}'s figure is withheld. {why}" for name, why in self.withheld.items()]
        standings = [(row.model, self._figure(row)) for row in self.values.itertuples()]
        few = len(self.names) <= ALL_PAIRS
        shown = combinations(self.names, 2) if few else pairwise(self.names)
        advice, pairs = [*self._lead(), *self._trade()], [self.pair(*pair) for pair in shown]
        key, basis = self.result.description.key, self.metric.basis
        return Ranking(key, headline, withheld, advice, basis, standings, pairs)

    def _strongest(self) -> list[str]:
        return [a for a in self.names if all(self.beats(a, b) for b in self.names if b != a)]

    def _headline(self) -> str:
        names, metric = self.names, self.metric
        weakest = [a for a in names if all(self.beats(b, a) for b in names if b != a)]
        text = f"{weakest[0] if weakest else f'Cannot tell which {self.noun}'} {metric.weakest}."
        ahead = [a for a in names if any(self.beats(a, b) for b in names if b != a)]
        last = [name for name in self.analysis.members if name in names and name not in ahead]
        if self.are_alike(last) and all(self.beats(a, b) for a in ahead for b in last):
            place = ", and the weakest" if ahead else ""
            text = f"{listed(last)} are alike {self.where}, to within {self.margin}{place}."
        text += "".join(f" {name} {metric.strongest}." for name in self._strongest())
        if not any(self._share_a_source(*pair) for pair in combinations(names, 2)):
            text += f" No pair was tested: {NO_THIRD_SOURCE.format(self.noun)}."
        return f"Leaving out {some_of(list(self.withheld))}: {text}" if self.withheld else text

    def _lead(self) -> Iterator[str]:
        """Say how far the first is ahead, and what would decide the closest calls at each end."""
        if len(self.names) < 2 or not self.tests:
            return
        first, second, *others = reversed(self.names)
        yield self.pair(second, first, briefly=True)
        behind = [name for name in others if self.beats(first, name)]
        if behind and not self.beats(first, second):
            yield self.pair(behind[0], first, briefly=True)
            if behind[1:]:
                yield f"It is also ahead of {some_of(behind[1:], 3)}."
        if len(others) == 1 and self.beats(first, second) and not self.beats(second, others[0]):
            yield self.pair(others[0], second, briefly=True)

    def _trade(self) -> Iterator[str]:
        """Name the best model that pays for a lead here with its clean accuracy."""
        if not (self.metric.under and self.analysis.has_clean):
            return
        clean = _on_clean(self.analysis)
        for robust, accurate in combinations(reversed(self.names), 2):
            if self.beats(robust, accurate) and clean.beats(accurate, robust):
                gain, loss = (
                    self.metric.show_gap(abs(its.tests[frozenset((robust, accurate))].difference))
                    for its in (clean, self)
                )
                yield (
                    f"There is a trade: {accurate} is {gain} points better than {robust} on clean "
                    f"images, and {loss} points worse {self.metric.under}."
                )
                return

    def _share_a_source(self, a: str, b: str) -> bool:
        return isinstance(self.result, Curve) or self.result.overall in self.result.groups(a, b)

    def _figure(self, row: Any) -> str:
        if not row.n:
            return "no image to score"
        value, low, high = map(self.metric.show, (row.value, row.low, row.high))
        if len(members := self.analysis.members[row.model]) > 1:
            value += f" ± {self.metric.show_gap(row.deviation)} over {len(members)} models"
        return f"{value} (95% interval {low} to {high}, n = {row.n})"

    def _alone(self) -> str:
        analysis, result, row = self.analysis, self.result, next(self.values.itertuples())
        labelled, norm = analysis.manifest.data.labelled, result.description.norm
        scores = f"{row.model} {'is right' if labelled else 'agrees with its clean prediction'} on"
        if isinstance(result, Grid):
            return f"{scores} {row.value:.1%} {self.metric.under}."
        if result.description.study == UNION:
            return f"{scores} {row.value:.1%} under all the threats together."
        if self.metric.name.endswith("distance"):
            which = f"{self.metric.name.partition('_')[0]} {NORMS[norm].title}"
            return f"{row.model}'s {which} distance is {self.metric.show(row.value)}."
        clean = analysis.values(analysis.clean, "accuracy").set_index("model").value[row.model]
        text = f"{scores} {clean:.1%} of clean images"
        known = analysis.values(result, "accuracy").dropna(subset="value")
        if not norm or known.empty:
            return (
                f"{text}." if labelled else f"{row.model} has no labels or attack to be scored by."
            )
        halved = known[known.value <= clean / 2]
        point = halved.iloc[0] if len(halved) else known.iloc[-1]
        at = f"{point.value:.1%} at a radius of {format_radius(point.eps, norm)}."
        return f"{text}, and on {at}" if labelled else f"{scores} {at}"

    def _untested(self, a: str, b: str) -> str:
        """Why no gap between these two can be stated, if none can."""
        result = self.result
        if not self._share_a_source(a, b):
            return f", since {NO_THIRD_SOURCE.format(self.noun)}"
        if isinstance(result, Curve) and result.models[a].studies != result.models[b].studies:
            return ", since they didn't meet the same attacks"
        if frozenset((a, b)) not in self.tests:
            return ", since they share no image to score"
        return " from the built-in sample" if self.analysis.manifest.data.kind == "sample" else ""

    def doubt(self, a: str, b: str) -> str:
        """Say why neither of these two is called the better."""
        if self._untested(a, b) or (test := self.test(a, b)).is_same or test.warning or test.alike:
            return self.pair(a, b)
        return (
            f"The gap of {self.gap(a, b)} between {a} and {b} {self.where} could be chance. It "
            f"would take {to_tell(difference_in(test), test.tests, self.analysis.look)}."
        )

    def pair(self, a: str, b: str, briefly: bool = False) -> str:
        if reason := self._untested(a, b):
            return f"{a} against {b}: cannot tell{reason}."
        test, metric = self.tests[frozenset((a, b))], self.metric
        decided = test.better in (a, b)
        b_leads = test.better == test.model_b if decided else test.difference < 0
        sign = -1 if b_leads else 1
        ahead, behind = (test.model_a, test.model_b)[::sign]
        low, high = map(metric.show_gap, sorted((sign * test.low + 0.0, sign * test.high + 0.0)))
        p = "p < 0.001" if test.p_adjusted < 0.001 else f"p = {test.p_adjusted:.2g}"
        detail = f"{low} to {high}"
        if not briefly:
            detail += f"; corrected {p}, n = {test.n}"
        gap = f"{metric.show_gap(abs(test.difference))}{metric.gap_unit} ({detail})"
        if decided:
            return f"{ahead} is ahead of {behind} by {gap}."
        if test.alike:
            detail = f"{low} to {high}" if briefly else f"{low} to {high}; n = {test.n}"
            return f"{ahead} and {behind} are alike: their gap is under {self.margin} ({detail})."
        if test.is_same:
            return (
                f"{ahead} and {behind} agree on all {test.n} images: each is right wherever the "
                f"other is. Any gap between them is under {high}{metric.gap_unit}."
            )
        start = f"{ahead} against {behind}: cannot tell"
        if self.analysis.of_groups and test.warning in self.analysis.groups.alone.values():
            return f"{start}, since {test.warning}."
        needed = to_tell(difference_in(test), test.tests, self.analysis.look)
        return f"{start}. A gap of {gap} could be chance, and it would take {needed}."
