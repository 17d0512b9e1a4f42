"""The choice in plain words: which model to take, what that costs, and where it is weak."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from brittle.analysis.analyse import Analysis
from brittle.analysis.proofs import PROVED, UNBROKEN
from brittle.analysis.ranking import Contest, contests, rankings
from brittle.analysis.slices import Slice, surely_worse
from brittle.analysis.statistics import ALPHA
from brittle.core.errors import listed, some_of
from brittle.core.radii import NORMS, format_radius

LARGER = 1.5  # times another model's parameters, from which the size is worth a sentence
MOST_WEAKNESSES = 4
MOST_BRACKETS = 4  # models, in each norm


@dataclass(frozen=True)
class Decision:
    headline: str
    reasons: list[str]
    costs: list[str]
    weaknesses: list[str]
    brackets: list[str]  # on the true accuracy, where it has a proved lower bound
    doubt: str = ""  # why no one model is chosen, for a reader who doesn't see the rankings

    def __str__(self) -> str:
        return " ".join([self.headline, *self.reasons, *self.costs]).strip()


def verdict(analysis: Analysis) -> list[str]:
    """The whole answer in lines: each ranking, any choice, what is proved, and each weak spot."""
    decision = decide(analysis)
    choice = "" if decision.doubt else decision
    lines = *rankings(analysis), choice, *decision.brackets, *decision.weaknesses
    return [line for line in map(str, lines) if line]


def decide(analysis: Analysis) -> Decision:
    """Keep the models that none surely beats: in the first ranking, and then in each of the rest.

    The headline is empty if there is nothing to choose between.
    """
    view = analysis.headline
    if len(view.by_group.members) > 1 and not view.groups.alone:
        view = view.by_group
    found, brackets = contests(view), list(_brackets(view))
    left = list(reversed(found[0].names)) if found else []
    if len(left) < 2:
        return Decision("", [], [], list(_weaknesses(view, left)), brackets)
    level = {contest: ALPHA / max(1, len(found) - 1) for contest in found} | {found[0]: ALPHA}

    def beats(contest: Contest, winner: str, loser: str) -> bool:
        return (
            contest.beats(winner, loser) and contest.test(winner, loser).p_adjusted < level[contest]
        )

    rivals = left
    for contest in found:
        left = [a for a in left if not any(beats(contest, b, a) for b in left)] or left
    weaknesses = list(_weaknesses(view, left))
    absent = [name for name in view.members if name not in rivals]  # withheld, or not measured
    start = f"Leaving out {some_of(absent)}: " if absent else ""
    if len(left) > 1:
        headline = f"No {view.noun} is surely the best."
        if len(left) < len(rivals):
            headline = f"Choose {'between' if len(left) == 2 else 'among'} {listed(left)}."
        elif found[0].are_alike(left):
            headline = f"{listed(left)} are alike {found[0].where}."
        costs, doubt = list(_size(view, *left[:2])), found[0].doubt(*left[:2])
        return Decision(start + headline, [], costs, weaknesses, brackets, doubt)

    (chosen,), others = left, [name for name in rivals if name not in left]
    wins = [(c, other) for c in found for other in others if beats(c, chosen, other)]
    losses = [(c, other) for c in found for other in others if c.beats(other, chosen)]
    headline = f"Choose {chosen}."
    if losses and wins:
        headline = f"Choose {chosen}, if {view.accuracy} {wins[0][0].where} matters most."
    costs = [*_gaps("behind", chosen, losses), *_size(view, chosen, others[0])]
    if unknown := [c.where for c in found if c.names and chosen not in c.names]:
        headline = f"{chosen} leads, but has no figure {listed(unknown)}."
    reasons = list(_gaps("ahead of", chosen, wins))
    return Decision(start + headline, reasons, costs, weaknesses, brackets)


def _gaps(relation: str, chosen: str, pairs: Sequence[tuple[Contest, str]]) -> Iterator[str]:
    """Say by how much it is ahead or behind, against the best such rival in each ranking."""
    gaps: dict[str, list[str]] = defaultdict(list)
    for contest, other in dict(reversed(pairs)).items():
        gaps[other].insert(0, f"{contest.gap(chosen, other)} {contest.where}")
    for other, its in reversed(gaps.items()):
        yield f"It is {relation} {other} by {listed(its)}."


def _brackets(view: Analysis) -> Iterator[str]:
    """State both bounds for the best models, at the largest radius where any image is proved."""
    for curve in view.proofs:
        proved = view.values(curve, PROVED).dropna(subset="value")
        radius = max(proved.eps[proved.value > 0], default=curve.radii[0])
        unbroken = view.values(curve, UNBROKEN).set_index(["model", "eps"]).value
        norm = curve.description.norm
        at = f"At {NORMS[norm].title} {format_radius(radius, norm)}"
        for row in proved[proved.eps == radius].nlargest(MOST_BRACKETS, "value").itertuples():
            true = f"{at}, the true {view.accuracy} of {row.model} on these images is"
            if view.is_smoothed(row.model):
                yield (
                    f"{at}, {row.model} is certified on {row.value:.1%} of these images. Each "
                    "certificate is wrong with probability at most "
                    f"{curve.description.settings['alpha']:g}."
                )
            elif math.isnan(most := unbroken[row.model, radius]):
                yield f"{true} proved to be at least {row.value:.1%}."
            elif most == row.value:
                yield f"{true} exactly {most:.1%}: every image is either proved or broken."
            else:
                yield f"{true} from {row.value:.1%} (proved) to {most:.1%} (unbroken)."


def _size(view: Analysis, first: str, second: str) -> Iterator[str]:
    models = view.manifest.models
    sizes = {n: fmean(models[m].parameters for m in view.members[n]) for n in (first, second)}
    small, large = sorted(sizes, key=sizes.__getitem__)
    if sizes[small] and (ratio := sizes[large] / sizes[small]) >= LARGER:
        yield f"{large} has {ratio:.1f} times as many parameters as {small}."


def _weaknesses(view: Analysis, leaders: Sequence[str]) -> Iterator[str]:
    """Name the weak slices, the leaders' first, and then their sure falls and changed answers."""
    alike = defaultdict(list)
    for each in sorted(surely_worse(view), key=lambda each: each.model not in leaders):
        alike[each.by, each.name].append(each)
    classes = view.slicing.of_classes
    for by, name in sorted(alike, key=lambda key: key[0] == classes)[:MOST_WEAKNESSES]:
        place = f"on the class {name}" if by == classes else f"where {by} is {name}"
        yield _weak_slice(place, alike[by, name])
    for grid in (grid for grid in view.grids if grid.is_shifted):
        falls = view.values(grid, "fall")
        for row in falls[falls.model.isin(leaders[:2]) & (falls.low > 0)].itertuples():
            yield (
                f"On {row.condition}, {row.model} loses {100 * row.value:.1f} points "
                f"({100 * row.low:.1f} to {100 * row.high:.1f})."
            )
    for row in view.by_model.values(view.clean, "flipped").dropna(subset="value").itertuples():
        original = view.manifest.models[row.model].reference
        if row.value:
            yield f"{row.model} and {original} disagree on {row.value:.0f} of the {row.n} images."


def _weak_slice(place: str, slices: Sequence[Slice]) -> str:
    first, *rest = slices
    text = (
        f"{first.model} is weak {place}: it is right on {first.right / first.images:.1%} of those "
        f"{first.images} images, and on {first.others:.1%} of the others."
    )
    also = [f"{each.model} ({each.right / each.images:.1%})" for each in rest]
    also = [*also[:2], f"{len(also) - 2} more"] if also[3:] else also
    return f"{text} So {'are' if also[1:] else 'is'} {listed(also)}." if also else text
