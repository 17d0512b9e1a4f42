"""The paper's ten claims, each as the parts and comparisons that would bear it out."""

from collections.abc import Callable, Iterator
from itertools import permutations, product

import numpy as np
import pandas as pd
from scipy import stats

from brittle.analysis.analyse import Analysis
from brittle.analysis.crossed import Side
from brittle.analysis.curves import Curve
from brittle.analysis.grids import OVERALL, Cell
from brittle.analysis.notes import FEW_IN_A_CLASS
from brittle.analysis.statistics import ALPHA, Difference
from brittle.core.radii import NORMS
from brittle.paper.evidence import Evidence
from brittle.paper.families import FAMILIES, ByImage, Families
from brittle.paper.hypotheses import POINTS, Comparison, Finding, Part, decide

ORDER = (("vit", "mixer"), ("mixer", "cnn"), ("vit", "cnn"))
WHITE_BOX, QUERIES = ("fgsm", "pgd", "cw", "deepfool"), ("boundary", "bandits")
SMALLEST_RADIUS = 0.11 / 255
LIKE_ACCURACY = 0.02
UNEVEN = 0.1  # the gap in accuracy between classes that counts as very uneven
CLASSES_WON = 0.945

Claim = Callable[[Families, Evidence], Iterator[Part]]
CLAIMS: dict[Claim, tuple[str, tuple[str, ...]]] = {}  # in the order that they are numbered


def claim(text: str, *studies: str) -> Callable[[Claim], Claim]:
    """Register a function as the test of a claim that rests on these studies."""

    def register(test: Claim) -> Claim:
        CLAIMS[test] = text, studies
        return test

    return register


def findings(evidence: Evidence) -> Iterator[Finding]:
    for test, (text, studies) in CLAIMS.items():
        found = Families(evidence.run_with(studies), studies)
        parts = list(test(found, evidence))
        if studies:
            parts = [part._replace(missing=list(found.missing(part.families))) for part in parts]
        yield decide(text, parts)


def _ahead(first: str, second: str) -> str:
    return f"{FAMILIES[first]} ahead of {FAMILIES[second]}"


def _robustness(run: Analysis, curve: Curve) -> tuple[ByImage, str]:
    """Score each image by its least distance, the queries to break it, or the radii withstood."""
    if curve.distances:
        return curve.distances, f"in {NORMS[curve.description.norm].title} distance"
    if counted := curve.description.counted:
        costs = {}
        for model, scores in curve.models.items():
            rows = run.records.of(curve.description, model)
            cost = rows[rows.attack != ""].groupby("image")[counted].first().astype(float)
            costs[model] = cost.reindex(scores.right.dropna().index).fillna(np.inf)
        return costs, "queries"
    radii = [radius for radius in curve.radii if radius > SMALLEST_RADIUS]
    right = {model: scores.right.reindex(columns=radii) for model, scores in curve.models.items()}
    return {model: its.mean(axis=1, skipna=False) for model, its in right.items()}, POINTS


def _in_order(found: Families, needs: str) -> Iterator[Part]:
    measures = {c.description.title: _robustness(found.run, c) for c in found.curves if found.run}
    for pair in ORDER:
        comparisons = []
        for title, (values, unit) in measures.items():
            ours, theirs = (found.side(family, values) for family in pair)
            comparisons += found.compare(title, ours, theirs, found.models(*pair), unit)
        yield Part(_ahead(*pair), pair, comparisons, needs)


@claim("Under white-box attack above 0.1/255, ViT leads Mixer, and Mixer the CNNs", *WHITE_BOX)
def white_box(found: Families, _: Evidence) -> Iterator[Part]:
    return _in_order(found, "a radius above 0.1/255, and images that all its models get right")


@claim("The same order holds under query attacks", *QUERIES)
def queries(found: Families, _: Evidence) -> Iterator[Part]:
    return _in_order(found, "a search that succeeds, on an image that all its models get right")


@claim("Examples transfer best inside a family, and worst from CNN to ViT", "transfer")
def transfer(found: Families, _: Evidence) -> Iterator[Part]:
    def side(source: str, target: str) -> Side:
        pairs = product(found.members[source], found.members[target])
        return {(s, t): found.by_source(t)[s] for s, t in pairs if s in found.by_source(t)}

    def weaker(pair: tuple[str, str], other: tuple[str, str], needs: str) -> Part:
        ours, theirs = (f"{FAMILIES[a]} to {FAMILIES[b]}" for a, b in (pair, other))
        families = list(dict.fromkeys([*pair, *other]))
        tested = found.compare("accuracy", side(*pair), side(*other), found.models(*families))
        return Part(f"{ours} transfers worse than {theirs}", families, tested, needs)

    across, worst = list(permutations(FAMILIES, 2)), ("cnn", "vit")
    for source, target in across:
        yield weaker((source, target), (target, target), f"two {FAMILIES[target]}s with gradients")
    yield from (weaker(worst, pair, "models with gradients") for pair in across if pair != worst)


@claim("In the toy task the CNN is least robust, and its perturbation repeats the stripe")
def toy(_: Families, evidence: Evidence) -> Iterator[Part]:
    """Compare the CNN with the FC and ViT networks by Welch's test over the seeds."""

    def cnn_has(title: str, sign: int, condition: str, metric: str, unit: str) -> Part:
        if not evidence.toy:
            return Part(title, (), [], "the study toy")
        rows, comparisons, missing = evidence.toy.per_seed, [], []
        rows = rows[(rows.condition == condition) & (rows.metric == metric)].dropna(subset="value")
        for other in ("FC", "ViT"):
            ours, theirs = (sign * rows.value[rows.model == name] for name in ("CNN", other))
            if min(len(ours), len(theirs)) < 2:
                missing.append(f"it needs two seeds each of the toy's CNN and {other} that learn")
            else:
                result = _welch(ours.astype(float), theirs.astype(float))
                comparisons.append(Comparison(f"against {other}", result, unit, True, "seeds"))
        return Part(title, (), comparisons, missing=missing)

    yield cnn_has("The CNN's distance is least", -1, "", "least_distance", "in L2 distance")
    yield cnn_has(
        "Its PGD perturbation repeats the stripe most", 1, "pgd", "repeated_share", POINTS
    )


def _welch(ours: pd.Series, theirs: pd.Series) -> Difference:
    test, gap = stats.ttest_ind(ours, theirs, equal_var=False), ours.mean() - theirs.mean()
    low, high = test.confidence_interval()
    return Difference(min(len(ours), len(theirs)), gap, low, high, np.fmin(test.pvalue, 1), gap)


@claim("ViT leans on low frequencies, and CNNs on high ones", "frequency")
def frequencies(found: Families, _: Evidence) -> Iterator[Part]:
    for kind, pair in (("low_pass", ("vit", "cnn")), ("high_pass", ("cnn", "vit"))):
        right = found.means(Cell(condition=kind))
        ours, theirs = (found.side(family, right) for family in pair)
        tested = found.compare("accuracy", ours, theirs, found.models(*pair))
        title = f"{_ahead(*pair)} under {kind.replace('_', '-')}es"
        yield Part(title, pair, tested, f"the filter {kind}, and images that its models get right")


@claim("At like clean accuracy, ViT and Mixer withstand corruptions better", "corruptions")
def corruptions(found: Families, evidence: Evidence) -> Iterator[Part]:
    """Compare each group, or single model, with each of CNNs that is as accurate when clean."""
    run, right = found.run, found.means(OVERALL)
    clean = run if run and run.has_clean else evidence.imagenet or evidence.main
    scores = clean.clean.models if clean else {}

    def groups(family: str) -> Iterator[tuple[str, list[str]]]:
        for name, members in run.groups.members.items() if run else ():
            if set(members) <= right.keys() & scores.keys() & set(found.members[family]):
                yield name, members

    def alike(ours: list[str], theirs: list[str]) -> bool:
        both = pd.DataFrame({model: scores[model].right[0.0] for model in ours + theirs}).dropna()
        gap = both[ours].mean().mean() - both[theirs].mean().mean()
        return bool(abs(gap) <= LIKE_ACCURACY + 1e-9)

    for first in ("vit", "mixer"):
        comparisons = []
        for (a, ours), (b, theirs) in product(groups(first), groups("cnn")):
            if alike(ours, theirs):
                one: Side = {(model,): right[model] for model in ours}
                other: Side = {(model,): right[model] for model in theirs}
                comparisons += found.compare(f"{a} against {b}", one, other, ours + theirs)
        needs = f"a {FAMILIES[first]} and a CNN whose clean accuracies are within 2 points"
        yield Part(_ahead(first, "cnn"), (first, "cnn"), comparisons, needs)


def _ahead_under_universal(found: Families, first: str, second: str) -> Part:
    """Score each pair of models on the perturbations that were fitted on neither of them."""
    ours, theirs = dict[tuple[str, ...], pd.Series](), dict[tuple[str, ...], pd.Series]()
    for a, b in product(found.members[first], found.members[second]):
        for source in (s for s in found.by_source(a) if s in found.by_source(b)):
            ours[a, b, source], theirs[a, b, source] = (found.by_source(m)[source] for m in (a, b))
    tested = found.compare("accuracy", ours, theirs, found.models(first, second))
    needs = "a third model, to fit a perturbation that is foreign to both"
    return Part(_ahead(first, second), (first, second), tested, needs)


@claim(
    "Mixer is extremely vulnerable to universal perturbations (probably a scoring slip)",
    "universal",
)
def mixer_universal(found: Families, _: Evidence) -> Iterator[Part]:
    yield from (_ahead_under_universal(found, first, "mixer") for first in ("vit", "cnn"))
    mixers = found.members["mixer"]
    wrong: Side = {(m, s): 1 - right for m in mixers for s, right in found.by_source(m).items()}
    tested = found.compare("error over 50%", wrong, _level(0.5, wrong), mixers)
    yield Part("Mixer loses most images to others' perturbations", ["mixer"], tested, "two models")


def _level(value: float, like: Side) -> Side:
    """A side that has this value on every image, and depends on no model."""
    return {(): pd.Series(value, next(iter(like.values())).index)} if like else {}


@claim("ViT resists transferred universal perturbations better than the CNNs", "universal")
def vit_universal(found: Families, _: Evidence) -> Iterator[Part]:
    yield _ahead_under_universal(found, "vit", "cnn")


@claim(
    "Robustness is uneven across classes, and ViT and Mixer beat the CNNs in nearly all",
    "classwise",
)
def classes(found: Families, _: Evidence) -> Iterator[Part]:
    """Test the class accuracies, unless a class has so few images that ties would hide the wins."""
    right, of_image = pd.DataFrame(), pd.Series()
    if (run := found.run) and found.curves:
        curve = found.curves[0]
        right = pd.DataFrame({m: s.right.get(curve.radii[0]) for m, s in curve.models.items()})
        right = right.dropna()
        of_image = run.classes[right.index]
    enough = of_image.nunique() > 1 and of_image.value_counts().min() >= FEW_IN_A_CLASS
    tables = {f: right.filter(its) for f, its in found.members.items() if enough}
    tables = {family: table for family, table in tables.items() if table.size}

    needs = f"{FEW_IN_A_CLASS} images of each class"
    gaps = [c for f, table in tables.items() for c in _class_gap(found, f, table, of_image)]
    title = "The best quarter of the classes is over 10 points above the worst"
    yield Part(title, [family for family in FAMILIES if found.members[family]], gaps, needs)
    for pair in (("vit", "cnn"), ("mixer", "cnn")):
        means = [tables[family].mean(axis=1) for family in pair if family in tables]
        won = list(_classes_won(means[0] - means[1], of_image)) if len(means) == 2 else []
        title = f"{_ahead(*pair)} in over 94.5% of the classes that aren't tied"
        yield Part(title, pair, won, "a class that isn't tied" if len(means) == 2 else needs)


def _class_gap(
    found: Families, family: str, right: pd.DataFrame, of_image: pd.Series
) -> list[Comparison]:
    """Test the gap between the best and the worst quarter of the classes.

    Measured on the images that picked the classes, the gap is too wide, and on others it is too
    narrow. So only the first can contradict the claim, and only the second can support it.
    """

    def gap(picking: pd.Series, scored: pd.Series) -> list[Comparison]:
        accuracy = right[picking].mean(axis=1).groupby(of_image).mean()
        ranked, quarter = accuracy.sort_values(kind="stable").index, max(1, len(accuracy) // 4)
        best, worst = (of_image[scored].isin(its) for its in (ranked[-quarter:], ranked[:quarter]))
        # With these weights, the mean over all the images is the gap between the two quarters.
        weights = best / best.mean() - worst / worst.mean()
        side: Side = {(m,): weights * (its - its.mean()) for m, its in right[scored].items()}
        return found.compare(f"{FAMILIES[family]}'s excess", side, _level(UNEVEN, side), [])

    half, whole = of_image.groupby(of_image).cumcount() % 2 == 0, of_image.notna()
    (narrow,), (wide,) = gap(half, ~half), gap(whole, whole)
    if narrow.result.difference >= 0:
        return [narrow]
    if wide.result.difference < 0:
        return [wide]
    return [narrow._replace(result=narrow.result._replace(high=wide.result.high, p=1.0))]


def _classes_won(gaps: pd.Series, of_image: pd.Series) -> Iterator[Comparison]:
    """Test the share of the classes won, from each image's gap between two families.

    A class's few images can lose it by chance, so only losses that its own t-test shows count
    against the claim.
    """
    classes = gaps.groupby(of_image).agg(["mean", "sem", "size"])
    if not (untied := len(classes := classes[classes["mean"].abs() > 1e-9])):
        return
    test = stats.binomtest(wins := int((classes["mean"] > 0).sum()), untied, CLASSES_WON)
    excess, low, p = test.statistic - CLASSES_WON, test.proportion_ci().low, test.pvalue
    highest = classes["mean"] + stats.t.isf(ALPHA / 2, classes["size"] - 1) * classes["sem"]
    lost = int((highest < 0).sum())
    not_lost = stats.binomtest(untied - lost, untied, CLASSES_WON * (1 - ALPHA / 2), "less")
    if excess < 0:
        p = min(1, 2 * not_lost.pvalue)
    high = stats.binomtest(untied - lost, untied).proportion_ci().high
    result = Difference(untied, excess, low - CLASSES_WON, high - CLASSES_WON, p, excess)
    measure = f"excess won ({wins} of {untied}; {lost} clearly lost)"
    yield Comparison(measure, result, counts="classes")


@claim("Under frequency filters, Mixer is more like a CNN than like ViT", "frequency")
def mixer_frequencies(found: Families, _: Evidence) -> Iterator[Part]:
    right = {m: grid.table(m, grid.cells) for grid in found.grids for m in grid.models}

    def unlike(family: str) -> Side:
        pairs = product(found.members["mixer"], found.members[family])
        differs = {(a, b): right[a] - right[b] for a, b in pairs if a in right and b in right}
        return {pair: its.abs().mean(axis=1, skipna=False) for pair, its in differs.items()}

    tested = found.compare("agreement", unlike("vit"), unlike("cnn"), found.models(*FAMILIES))
    yield Part("Mixer agrees more often with a CNN than with a ViT", list(FAMILIES), tested)
