"""Records arranged for scoring: for each model, which images are right at which radius."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from brittle.analysis.records import Records
from brittle.core.records import Description, Status
from brittle.store.manifest import MeasurementEntry

WORST_CASE = "worst_case"


@dataclass(frozen=True)
class Scores:
    """One model's results under one attack. Every table here has a row for each image."""

    # A column for each radius: 1 right, 0 wrong, NaN no result. The clean study has radius 0.
    right: pd.DataFrame
    # A column for each attack: the least radius within which it broke the image, or infinity.
    breaks: pd.DataFrame
    numerical_failure: pd.Series
    # If a least-distance attack ran: 0 for a clean error, infinite if unbroken, NaN if unknown.
    distance: pd.Series | None
    studies: frozenset[str]
    # Like `right`: whether a targeted attack reached its target, or NaN where it had none to reach.
    hit: pd.DataFrame | None = None
    # Like `right`, for a random model: the lower, the stronger the example, by other draws.
    selection: pd.DataFrame | None = None
    # Like `right`, where that holds what is proved: whether no attack broke the image.
    unbroken: pd.DataFrame | None = None

    def first(self, count: int) -> "Scores":
        tables = {k: v for k, v in vars(self).items() if isinstance(v, pd.DataFrame | pd.Series)}
        return replace(self, **{name: table.iloc[:count] for name, table in tables.items()})


@dataclass(frozen=True)
class Curve:
    description: Description
    models: dict[str, Scores]

    @property
    def heading(self) -> str:
        return self.description.heading

    @property
    def radii(self) -> list[float]:
        return sorted({radius for scores in self.models.values() for radius in scores.right})

    @property
    def distances(self) -> dict[str, pd.Series]:
        return {m: s.distance for m, s in self.models.items() if s.distance is not None}

    @property
    def counts(self) -> dict[str, int]:
        """How many of the run's first images each model has finished."""
        return {model: len(scores.right) for model, scores in self.models.items()}

    def first(self, counts: Mapping[str, int]) -> "Curve":
        return replace(self, models={m: s.first(counts[m]) for m, s in self.models.items()})

    def covers(self, radius: float) -> bool:
        return self.description.kind == "distance" or radius in self.description.radii

    def was_right(self, model: str, images: pd.Index) -> pd.Series:
        """Whether the model gets each of these images right. Call it on the clean curve."""
        return self.models[model].right[0.0].reindex(images) > 0.5  # in most draws


def attacks_at(attacks: Sequence[Curve], model: str, norm: str, radius: float) -> list[Curve]:
    """The attacks that were run on the model at this radius."""
    in_norm = (curve for curve in attacks if curve.description.norm == norm)
    return [curve for curve in in_norm if model in curve.models and curve.covers(radius)]


def rows_of(table: pd.DataFrame, description: Description) -> pd.DataFrame:
    rows = table[(table.study == description.study) & (table.norm == description.norm)]
    return overall(rows, description) if description.condition else rows


def overall(table: pd.DataFrame, description: Description) -> pd.DataFrame:
    """The rows of a measurement's summary, or of its tests, that are about the whole of it."""
    return table[table.condition == description.condition]


def scored(rows: pd.DataFrame) -> pd.DataFrame:
    """The records with `correct` as a number, which for a random model is a share of the draws."""
    return rows.assign(correct=rows.expected_accuracy.fillna(rows.correct.astype(float)))


def complete(description: Description, rows: pd.DataFrame) -> pd.Index:
    """The images that have a record at every radius."""
    radii = rows.groupby("image").eps.nunique()
    return radii.index[radii >= len(description.epsilons)]


def finished(order: pd.Index, done: pd.Index) -> pd.Index:
    """The run's images up to the first one that is not done.

    Fragile images finish first, so scoring all that an interrupted run has would be biased.
    """
    return order[: int(np.append(done.unique().get_indexer(order) >= 0, False).argmin())]


def measured(entry: MeasurementEntry, records: Records, order: pd.Index) -> Curve:
    models = {}
    for model in entry.images:
        rows = records.of(entry, model)
        current = rows[rows.effort == entry.effort_for(model)] if entry.adaptive else rows
        if len(images := finished(order, complete(entry, current))):
            models[model] = _scores(entry, rows, images)
    return Curve(entry, models)


def _scores(description: Description, rows: pd.DataFrame, images: pd.Index) -> Scores:
    broken = rows[rows.attack != ""]
    reach = np.fmin(broken.distance, broken.eps)  # rounding can put a distance a hair past eps
    breaks = reach.groupby([broken.image, broken.attack]).min().unstack()
    attacks = list(
        dict.fromkeys([*description.attacks, *breaks])
    )  # it may start from others' examples
    breaks = breaks.reindex(index=images, columns=attacks).astype(float).fillna(np.inf)
    failed = images.isin(rows.image[rows.status == Status.NUMERICAL_FAILURE])
    distance = selection = None
    if description.kind == "distance":
        distance = rows.set_index("image").distance.loc[images]
        right = pd.DataFrame({radius: beyond(distance, radius) for radius in description.radii})
        aimed = rows.set_index("image").hit.loc[images].notna()
        hit = (1 - right).where(aimed, axis=0) if description.target else None
    else:
        rows = scored(rows.assign(eps=rows.eps.fillna(0.0)))

        def table(column: str) -> pd.DataFrame:
            return rows.pivot(index="image", columns="eps", values=column).loc[images]

        right, hit = table("correct"), table("hit") if description.target else None
        selection = table("selection_score") if rows.selection_score.notna().any() else None
    studies = frozenset([description.study])
    return Scores(right, breaks, pd.Series(failed, images), distance, studies, hit, selection)


def without_failed_attacks(curve: Curve, clean: Curve) -> Curve:
    """Blank a radius, or the distances, if only images that are wrong when clean have a result.

    Those would give an accuracy of 0% that says nothing about the attack.
    """

    def blanked(model: str, results: pd.Series) -> pd.Series:
        attacked = results[clean.was_right(model, results.index)]
        return results * np.nan if len(attacked) and attacked.isna().all() else results

    models = {}
    for model, scores in curve.models.items():
        distance = None if scores.distance is None else blanked(model, scores.distance)
        right = scores.right.apply(partial(blanked, model))
        models[model] = replace(scores, right=right, distance=distance)
    return Curve(curve.description, models)


def with_draws(curve: Curve, draws: Mapping[str, int]) -> Curve:
    """Count fewer draws than another model's as fewer attacks, since they too flatter a model."""
    used = {draws[model] for model in curve.models} - {0}
    models = {}
    for model, scores in curve.models.items():
        met = {f"{count} draws" for count in used if count <= (draws[model] or count)}
        models[model] = replace(scores, studies=scores.studies | met)
    return Curve(curve.description, models) if len(used) > 1 else curve


def beyond(distance: pd.Series, radius: float) -> pd.Series:
    return (distance > radius).astype(float).where(distance.notna())


def worst_cases(clean: Curve, attacks: Sequence[Curve]) -> list[Curve]:
    norms = dict.fromkeys(curve.description.norm for curve in attacks)
    return [
        _worst_case(clean, [c for c in attacks if c.description.norm == norm]) for norm in norms
    ]


def _worst_case(clean: Curve, curves: Sequence[Curve]) -> Curve:
    """Combine the attacks of one norm: an image is right only if none of them broke it."""
    models = {}
    for model, unattacked in clean.models.items():
        if ran := [(curve, curve.models[model]) for curve in curves if model in curve.models]:
            models[model] = _worst_scores(unattacked, ran)
    method = (
        "An image counts as right only if no attack broke it within the radius. "
        f"The studies behind this: {', '.join(curve.description.title for curve in curves)}."
    )
    norm, title = curves[0].description.norm, "Worst case"
    added = {radius for curve in curves for radius in curve.description.added_radii}
    added = added.difference(*(curve.description.fixed_radii for curve in curves))
    description = Description(
        study=WORST_CASE,
        norm=norm,
        kind="radius",
        title=title,
        method=method,
        added_radii=tuple(sorted(added)),
    )
    return without_failed_attacks(Curve(description, models), clean)


def _worst_scores(clean: Scores, ran: list[tuple[Curve, Scores]]) -> Scores:
    # Each index is a prefix of the run's order, so the shortest is inside all the others.
    images = min((clean.right.index, *(scores.right.index for _, scores in ran)), key=len)
    breaks = pd.concat([scores.breaks.loc[images].T for _, scores in ran])
    breaks = breaks.groupby(level=0, sort=False).min().T
    least = breaks.min(axis=1).mask(clean.right[0.0].loc[images] == 0, 0.0)

    right = {}
    for radius in sorted({radius for _, scores in ran for radius in scores.right}):
        here = [scores for curve, scores in ran if curve.covers(radius)]
        blank = [_unjudged(scores, radius).loc[images] for scores in here]
        failed = [b & s.numerical_failure.loc[images] for b, s in zip(blank, here, strict=True)]
        # A NaN may hide a weakness. An attack that left its radius merely shows nothing.
        unknown = np.any(failed, axis=0) | np.all(blank, axis=0)
        right[radius] = beyond(least.mask(unknown & (least > radius)), radius)

    distance = None
    if searches := [s.distance.loc[images] for _, s in ran if s.distance is not None]:
        distance = least.mask(np.isinf(least) & np.any([d.isna() for d in searches], axis=0))
    failures = np.any([scores.numerical_failure.loc[images] for _, scores in ran], axis=0)
    studies = frozenset().union(*(scores.studies for _, scores in ran))
    worst = Scores(pd.DataFrame(right), breaks, pd.Series(failures, images), distance, studies)
    if len({curve.description.target for curve, _ in ran}) == 1 and ran[0][0].description.target:
        hits = pd.concat([s.hit.loc[images].T for _, s in ran if s.hit is not None])
        worst = replace(worst, hit=hits.groupby(level=0).max().cummax().T)
    return worst if clean.selection is None else _on_a_random_model(worst, clean, ran)


def _on_a_random_model(worst: Scores, clean: Scores, ran: list[tuple[Curve, Scores]]) -> Scores:
    """Give each image the fresh score of the example that other draws ranked strongest."""
    images, aimed = worst.right.index, [scores for _, scores in ran if scores.hit is not None]
    # A targeted example is ranked by its hits, which don't compare with the others' errors.
    each = aimed if len(aimed) == len(ran) else [clean, *(s for _, s in ran if s.hit is None)]
    right, selection, hit = {}, {}, {}
    for radius in worst.right:
        within = [(scores, r) for scores in each for r in scores.right if r <= radius]
        chosen = strongest(within, images)
        right[radius] = chosen.right.mask(worst.right[radius].isna())
        selection[radius], hit[radius] = chosen.selection, chosen.hit
    hits = None if worst.hit is None else pd.DataFrame(hit)
    return replace(worst, right=pd.DataFrame(right), selection=pd.DataFrame(selection), hit=hits)


def strongest(examples: Sequence[tuple[Scores, float]], images: pd.Index) -> pd.DataFrame:
    """For each image, `right`, `selection` and `hit` of its best example on a random model."""
    tables = [
        pd.DataFrame(
            {
                "right": s.right[r],
                "selection": s.selection[r],
                "hit": np.nan if s.hit is None else s.hit[r],
            }
        )
        for s, r in examples
        if s.selection is not None
    ]
    if not tables:
        return pd.DataFrame(np.nan, images, ["right", "selection", "hit"])
    ranked = pd.concat(tables).sort_values("selection", kind="stable")
    return ranked[~ranked.index.duplicated()].reindex(images)


def _unjudged(scores: Scores, radius: float) -> pd.Series:
    return (scores.right[radius] if scores.distance is None else scores.distance).isna()
