"""The one place that decides whether a figure is fit to publish, or withheld with its cause."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from brittle.analysis.convergence import is_weak, last_falls
from brittle.analysis.curves import WORST_CASE, Curve, Scores
from brittle.analysis.grids import Grid
from brittle.analysis.records import Records
from brittle.analysis.spectra import Spectra
from brittle.analysis.statistics import ALPHA, sign_flip_p
from brittle.core.radii import NORMS, format_radius
from brittle.core.records import UNION, Description, Status
from brittle.store.manifest import Check, Manifest

Result = Curve | Grid | Spectra  # one measurement's records, arranged for scoring

PASSED, REMEDIED, FAILED = "passed", "remedied", "failed"
COLUMNS = ["model", "name", "question", "measured", "passed", "outcome", "remedy", "setting"]
STRAY_SHARE = 0.005  # of the images: so few can't move a figure by much
SQUARE_ALLOWANCE = 0.002  # AutoAttack's own limit on the share that only Square may break
WIDE_LEAD = 0.25  # as a share of the images that the gradient attacks broke
PLATEAU_SHARE = 0.97  # of the survivors: a stray image that falls is no slope
PLATEAU_IMAGES = 10  # fewer survivors than this, or than a tenth, can all hold by luck
PLANNED = "Random search is one of the searches that were planned for this model."
SURROGATE = "Give the model a 'surrogate' whose gradient can be followed."


class Finding(NamedTuple):
    """One check of one model, and the figures that rest on it."""

    model: str
    check: Check
    # Each is a measurement's key and a source, which is empty for all the sources.
    figures: frozenset[tuple[str, str]]
    setting: str = ""  # a sentence on what decides it, if it failed

    @property
    def outcome(self) -> str:
        if self.check.passed:
            return PASSED
        return REMEDIED if self.check.remedy else FAILED

    @property
    def cause(self) -> str:
        return f"{self.check.measured.removesuffix('.')}. {self.setting}".strip()


class Trust:
    """Every check of every model: those made before any attack, and those made on the records."""

    def __init__(self, manifest: Manifest, records: Records, results: Sequence[Result]) -> None:
        self._manifest, self._records, self._results = manifest, records, results
        self._described = {result.description.key: result.description for result in results}
        self._is_paper = any(r.description.settings.get("protocol") == "paper" for r in results)
        curves = [result for result in results if isinstance(result, Curve)]
        self._worst_cases = [c for c in curves if c.description.study == WORST_CASE]
        self._attacks = [c for c in curves if c.description.attacks]
        self.findings = [found for model in manifest.models for found in self._findings(model)]
        self.failures = [found for found in self.findings if found.outcome == FAILED]

    def causes(
        self, description: Description, models: Collection[str], source: str = ""
    ) -> list[Finding]:
        """The failed checks that withhold these models' figures in a measurement."""
        places = {(description.key, ""), (description.key, source)}
        return [f for f in self.failures if f.model in models and f.figures & places]

    def frame(self) -> pd.DataFrame:
        rows = [
            {"model": found.model, **found.check.model_dump(), "outcome": found.outcome}
            | {"setting": found.setting if found.outcome == FAILED else ""}
            for found in self.findings
        ]
        return pd.DataFrame(rows, columns=COLUMNS)

    def _findings(self, model: str) -> Iterator[Finding]:
        every, attacked = self._figures(model, self._described), self._gradient_figures(model)
        checks = self._manifest.models[model].checks
        by_scores = [key for key, each in self._described.items() if _follows_scores(each)]
        resting = {"scores": attacked | self._figures(model, by_scores)}
        before = [
            Finding(model, c, resting.get(c.name, attacked if c.of_gradient else every))
            for c in checks
        ]
        yield from before
        yield self._nan(model)
        yield from (flat := list(self._zero_gradient(model)))
        for worst in (curve for curve in self._worst_cases if model in curve.models):
            norm = worst.description.norm
            attacks = [c for c in self._attacks if c.description.norm == norm and model in c.models]
            yield from (races := list(self._random_search(model, attacks)))
            # Beside a gradient that is known to fail, a flat curve says nothing more.
            if all(found.outcome != FAILED for found in (*before, *flat, *races)):
                yield from self._plateau(model, worst, attacks)
            yield from self._convergence(model, attacks)

    def _figures(self, model: str, keys: Collection[str]) -> frozenset[tuple[str, str]]:
        """The model's figures in these measurements, and the union if one is a worst case."""
        met = [result.description for result in self._results if model in result.models]
        chosen = [each for each in met if each.key in keys and not self._papers(each)]
        if any(description.study == WORST_CASE for description in chosen):
            chosen += [description for description in met if description.study == UNION]
        return frozenset((description.key, "") for description in chosen)

    def _papers(self, description: Description) -> bool:
        """Whether it is an attack under the paper's protocol, whose figures stay as they are."""
        if _has_sources(description):  # these don't store their protocol
            return self._is_paper
        return description.settings.get("protocol") == "paper"

    def _gradient_figures(self, model: str) -> frozenset[tuple[str, str]]:
        """Examples that were made on another model owe nothing to this one's gradient."""
        shared = filter(_has_sources, self._described.values())
        own = {(description.key, model) for description in shared if not self._papers(description)}
        keys = [key for key, each in self._described.items() if _follows_gradients(each)]
        return self._figures(model, keys) | own

    def _overstated_figures(self, model: str) -> frozenset[tuple[str, str]]:
        """Those that a better gradient could lower, which an accuracy of zero is not among."""
        fallen = {
            (curve.description.key, "")
            for curve in self._results
            if isinstance(curve, Curve)
            and model in curve.models
            and _has_fallen(curve.models[model])
        }
        return self._gradient_figures(model) - fallen

    def _faults(self, model: str, flags: pd.Series) -> list[tuple[Description, int, int]]:
        """For each measurement: how many of its images have a flagged record, and of how many."""
        faults = self._records.faults
        counts = faults[flags & (faults.model == model)].groupby(["study", "norm"]).image.nunique()
        return [
            (entry, int(counts.get((entry.study, entry.norm), 0)), entry.images[model])
            for entry in self._manifest.measurements.values()
            if entry.images.get(model)
        ]

    def _nan(self, model: str) -> Finding:
        counts = self._faults(model, self._records.faults.status == Status.NUMERICAL_FAILURE)
        for worst in (curve for curve in self._worst_cases if model in curve.models):
            scores = worst.models[model]  # an image that another attack broke has its verdict
            unknown = scores.right.isna().any(axis=1) & scores.numerical_failure
            counts.append((worst.description, int(unknown.sum()), len(unknown)))
        spoilt = {each.key for each, count, images in counts if not _are_strays(count, images)}
        count, images = _largest_share(counts)
        check = Check(
            name="nan",
            question="Are its logits and gradients free of NaN?",
            measured=f"Its logits or gradient were NaN on {count} of the {images} images.",
            passed=not spoilt,
        )
        return Finding(model, check, self._figures(model, spoilt))

    def _zero_gradient(self, model: str) -> Iterator[Finding]:
        faults = self._records.faults
        counts = self._faults(model, faults.zero_gradient & faults.correct.eq(True))
        counts = [each for each in counts if _follows_gradients(each[0]) or _has_sources(each[0])]
        if counts and self._manifest.models[model].access == "gradients":
            count, images = _largest_share(counts)
            check = Check(
                name="zero_gradient",
                question="Did every search have a gradient to follow?",
                measured=(
                    f"Its gradient was exactly zero in a failed search on {count} of the {images} "
                    "images."
                ),
                passed=all(_are_strays(count, images) for _, count, images in counts),
            )
            yield Finding(model, check, self._overstated_figures(model), SURROGATE)

    def _random_search(self, model: str, attacks: Sequence[Curve]) -> Iterator[Finding]:
        entry = self._manifest.models[model]
        is_planned = entry.remedies or any(c.remedy and c.of_gradient for c in entry.checks)
        for curve in (curve for curve in attacks if curve.description.gradient_free):
            if entry.draws and not curve.description.is_gradient_free:
                continue  # a random model's examples are chosen among all the stages, with no race
            races = (_race(model, curve, attacks, radius) for radius in curve.description.radii)
            if race := max(filter(None, races), default=None):
                at = format_radius(race.radius, curve.description.norm)
                check = Check(
                    name="gradient_free",
                    question=f"Do gradients beat random search ({curve.heading})?",
                    measured=(
                        f"At {at}, the gradient searches broke {race.by_gradient} of the images, "
                        f"and a gradient-free attack broke {race.excess} more."
                    ),
                    passed=not race.is_lost,
                    remedy=PLANNED if race.is_lost and is_planned else "",
                )
                yield Finding(model, check, self._overstated_figures(model), SURROGATE)

    def _plateau(self, model: str, worst: Curve, attacks: Sequence[Curve]) -> Iterator[Finding]:
        norm = worst.description.norm
        slope = _slope(worst.models[model], norm)
        ran = [c.description for c in attacks if slope and c.covers(slope.end) and not is_weak(c)]
        if slope is None or not ran:  # weak attacks alone make no claim to break every image
            return
        measured = (
            f"From {format_radius(slope.start, norm)} to {format_radius(slope.end, norm)}, it "
            f"loses {slope.lost} more of the {len(worst.models[model].right)} images."
        )
        cascades = [d.title for d in ran if d.gradient_free and not d.is_gradient_free]
        if slope.is_flat and cascades:
            measured += (
                f" {cascades[0]} searched the others, so these radii are small for this model."
            )
        elif slope.is_flat:
            measured += " Either these radii are small for it, or the attacks are failing."
        check = Check(
            name="plateau",
            question=f"Does its accuracy fall as the {NORMS[norm].title} radius grows?",
            measured=measured,
            passed=bool(cascades) or not slope.is_flat,
        )
        has_gradients = self._manifest.models[model].access == "gradients"
        setting = "Add --study strong." if has_gradients else "Add a larger radius with --eps."
        yield Finding(model, check, self._figures(model, [worst.description.key]), setting)

    def _convergence(self, model: str, attacks: Sequence[Curve]) -> Iterator[Finding]:
        for curve in attacks:
            description = curve.description
            own = Curve(description, {model: curve.models[model]})
            for fall in last_falls(own, self._records).values():
                at = f" at {format_radius(fall.radius, description.norm)}" if fall.lost else ""
                state = "is still falling" if fall.goes_on else "has stopped falling"
                check = Check(
                    name="still_falling",
                    question=f"Has the search converged ({curve.heading})?",
                    measured=(
                        f"Its accuracy {state}: doubling the effort to {fall.effort:g} broke "
                        f"{fall.lost} more of the {fall.images} images{at}."
                    ),
                    passed=not fall.goes_on,
                )
                keys = {description.key, f"{WORST_CASE}-{description.norm}"}
                setting = f"--set strong.effort={4 * fall.effort:g} goes on from here."
                yield Finding(model, check, self._figures(model, keys), setting)


def _has_sources(description: Description) -> bool:
    return description.kind in ("transfer", "universal")


def _follows_gradients(description: Description) -> bool:
    if description.study == WORST_CASE:
        return description.norm != "spatial"  # whose grid is exhaustive
    if _has_sources(description):
        return False
    return description.kind == "spectrum" or not description.is_gradient_free


def _follows_scores(description: Description) -> bool:
    """Whether it is random search or the like. A grid, or a walk on the boundary, needs none."""
    is_searched = description.kind == "radius" and description.norm != "spatial"
    return is_searched and description.is_gradient_free


def _has_fallen(scores: Scores) -> bool:
    """Whether no image is left right, and no distance or hit rate could be bettered."""
    return bool(
        scores.distance is None and scores.hit is None and scores.right.eq(0).all(axis=None)
    )


def _are_strays(count: int, images: int) -> bool:
    return count <= min(max(1, STRAY_SHARE * images), images / 10)


def _largest_share(counts: Sequence[tuple[Description, int, int]]) -> tuple[int, int]:
    """The count and the images of the measurement that a fault bears on most."""
    pairs = [(count, images) for _, count, images in counts]
    return max(pairs, key=lambda pair: (not _are_strays(*pair), pair[0] / pair[1], pair[1]))


class Race(NamedTuple):
    """Random search against the gradient searches, at one radius."""

    is_lost: bool  # by the gradient searches
    excess: int  # how many more images random search broke
    by_gradient: int
    radius: float


def _race(model: str, curve: Curve, curves: Sequence[Curve], radius: float) -> Race | None:
    description, within = curve.description, curve.models[model].breaks <= radius
    broke = within[list(description.gradient_free)].any(axis=1)
    if not description.is_gradient_free:
        excess, others = int(broke.sum()), int((within.any(axis=1) & ~broke).sum())
        # AutoAttack's Square meets only what long searches have missed. In the other cascades,
        # random search runs early, and takes a few images on any rugged model.
        allowed = max(2, WIDE_LEAD * others)
        if description.study == "autoattack":
            allowed = SQUARE_ALLOWANCE * len(broke)
        return Race(excess > allowed, excess, others, radius)
    by_gradient = [
        other.models[model].breaks.drop(columns=list(other.description.gradient_free))
        for other in curves
        if other.covers(radius) and not (other.description.is_gradient_free or is_weak(other))
    ]
    if not by_gradient:
        return None
    # Square takes a few images from a short PGD on any model, so its lead must be wide and sure.
    theirs = (pd.concat(by_gradient, axis=1, join="inner") <= radius).any(axis=1)
    gaps = (broke.astype(int) - theirs).dropna().to_numpy(dtype=int)
    is_lost = gaps.sum() > WIDE_LEAD * theirs.sum() and sign_flip_p(gaps) < ALPHA
    return Race(bool(is_lost), max(0, int(gaps.sum())), int(theirs.sum()), radius)


class Slope(NamedTuple):
    """The fall in accuracy up to the largest radius, from one of half its size or less."""

    start: float
    end: float
    lost: int
    is_flat: bool


def _slope(scores: Scores, norm: str) -> Slope | None:
    right = scores.right
    largest = right.columns.max()
    smaller = [radius for radius in right if 0 < radius <= largest / 2]
    if not smaller or scores.hit is not None or NORMS[norm].meaning:  # these needn't fall to zero
        return None
    before, after = right[[smaller[-1], largest]].dropna().sum()
    # A survivor with a known least distance has been broken, if further out.
    placed = 0 if scores.distance is None else scores.distance.between(largest, 1e30).sum()
    are_many = after - placed >= max(PLATEAU_IMAGES, len(right) / 10)
    is_flat = bool(are_many and after >= PLATEAU_SHARE * before)
    return Slope(smaller[-1], largest, round(before - after), is_flat)


def unchecked(curves: Sequence[Curve]) -> Iterator[str]:
    """Note each gradient-free attack that no gradient attack shares a radius with."""
    for curve in (c for c in curves if c.description.is_gradient_free):
        description = curve.description
        others = [
            c
            for c in curves
            if c.description.norm == description.norm and not c.description.gradient_free
        ]
        if others and not any(c.covers(radius) for c in others for radius in description.radii):
            yield (
                f"No gradient attack ran at the radius of {description.title}, so the two weren't "
                "compared for masked gradients. --eps gives them the same radii."
            )
