"""How a claim is decided: it becomes comparisons between models, and each is a test."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from brittle.report.analysis import Analysis
from brittle.report.statistics import ALPHA, holm, sign_flip_p

SUPPORTED, CONTRADICTED, UNDECIDED = "supported", "contradicted", "not decided"
FAMILIES = {"vit": "ViT", "mixer": "Mixer", "cnn": "CNN"}
RULE = (
    "Each claim is split into parts, and each part into comparisons: as a rule, a sign test over "
    "the images for every pair of models of the families concerned, with Holm's correction over "
    "the claim. A claim is supported if every part ran and every comparison goes its way at the 5% "
    "level. It is contradicted if any comparison goes the other way at that level. Otherwise this "
    "run doesn't decide it. A model with a warning from the trust checks is left out."
)


class Duel(NamedTuple):
    label: str
    p: float
    lean: float  # positive if the evidence is for the claim


Parts = dict[str, list[Duel]]  # a part with no duels didn't run
ByImage = Mapping[str, pd.Series]  # for each model, a number an image; more is more robust


@dataclass(frozen=True)
class Finding:
    claim: str
    verdict: str
    evidence: list[str]  # a sentence a part


def sign_test(label: str, more: pd.Series, less: pd.Series) -> Iterator[Duel]:
    """That `more` is the larger on more images. Nothing, if they share none."""
    both = pd.DataFrame({"more": more, "less": less}).dropna()
    if len(both):
        signs = np.where(
            np.isclose(both.more, both.less), 0, np.where(both.more > both.less, 1, -1)
        )
        yield Duel(label, sign_flip_p(signs), signs.sum())


def members(run: Analysis | None, family: str) -> list[str]:
    models = run.manifest.models.items() if run else ()
    return [n for n, model in models if run and model.family == family and n not in run.doubts]


def ahead(
    run: Analysis | None,
    first: str,
    second: str,
    measures: Sequence[tuple[str, ByImage]],
    only: Callable[[str, str], bool] = lambda a, b: True,
) -> list[Duel]:
    """That every model of the first family is ahead of every one of the second, in each measure."""
    return [
        duel
        for a, b in product(members(run, first), members(run, second))
        for name, values in measures
        if a in values and b in values and only(a, b)
        for duel in sign_test(f"{a} against {b}{name and f' in {name}'}", values[a], values[b])
    ]


def decide(claim: str, parts: Parts) -> Finding:
    adjusted = iter(holm([duel.p for duels in parts.values() for duel in duels]))
    evidence, complete, contradicted = [], True, False
    for title, duels in parts.items():
        clear = [duel for duel in duels if next(adjusted) < ALPHA]
        against = [duel.label for duel in clear if duel.lean < 0]
        agreeing = len(clear) - len(against)
        complete &= bool(duels) and agreeing == len(duels)
        contradicted |= bool(against)
        text = f"holds in {agreeing} of {len(duels)} comparisons" if duels else "not tested"
        if against:
            text += f", and is reversed in {len(against)}, such as {against[0]}"
        evidence.append(f"{title}: {text}.")
    verdict = CONTRADICTED if contradicted else SUPPORTED if complete else UNDECIDED
    return Finding(claim, verdict, evidence)
