"""Which mistakes were made: what each class is taken for, and where the two leaders differ."""

from typing import NamedTuple

import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.scorecard import best_first
from brittle.core.radii import format_radius

EACH_WAY = 4  # images on which one of the two does better


class Differing(NamedTuple):
    image: str
    ahead: str
    outcomes: dict[str, str]  # in words, for each of the two


def confusions(analysis: Analysis, attacked: bool) -> pd.DataFrame:
    """For each model or group and class: its commonest mistake, how often, and of how many.

    Under attack, each image that is right when clean counts once, by its closest example.
    """
    clean = analysis.records.clean.dropna(subset=["label", "prediction"])
    tried, wrong = clean, clean[clean.label != clean.prediction]
    if attacked:
        right = clean[clean.label == clean.prediction]
        each = [
            _attacked(analysis, model, rows) for model, rows in right.groupby("model", sort=False)
        ]
        tried, wrong = (pd.concat([clean[:0], *(its[n] for its in each)]) for n in (0, 1))

    names, view = analysis.output_names, analysis.by_group
    owner = {member: name for name, members in view.members.items() for member in members}

    def named(rows: pd.DataFrame, **columns: str) -> pd.DataFrame:
        classes = {
            title: [names[m][int(output)] for m, output in zip(rows.model, rows[key], strict=True)]
            for title, key in columns.items()
        }
        return pd.DataFrame({"model": rows.model.map(owner).to_numpy(), **classes}, dtype=object)

    counts = named(wrong, actual="label", taken_for="prediction").value_counts(sort=False)
    commonest = (
        counts.rename("times").reset_index().sort_values("times", ascending=False, kind="stable")
    )
    totals = named(tried, actual="label").value_counts().rename("images").reset_index()
    return commonest.drop_duplicates(["model", "actual"]).merge(totals)


def _attacked(
    analysis: Analysis, model: str, right: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Those of a model's clean records that met an attack, and each one's closest example."""
    met, examples = pd.Series(False, right.index), [right[:0].assign(norm=0, distance=0.0)]
    attacks = [curve.description for curve in analysis.attacks if not curve.description.is_control]
    norms = [description.norm for description in attacks]
    for description in (each for each in attacks if not analysis.trust.causes(each, [model])):
        rows = analysis.records.of(description, model)
        met |= right.image.isin(rows.image)
        rows = rows[(rows.attack != "") & rows.image.isin(right.image) & rows.prediction.notna()]
        # Distances in different norms don't compare, so the run's first norm has precedence.
        examples.append(rows[[*right, "distance"]].assign(norm=norms.index(description.norm)))
    closest = pd.concat(examples).sort_values(["norm", "distance"]).drop_duplicates("image")
    return right[met], closest[list(right)]


def differing_images(analysis: Analysis) -> list[Differing]:
    """The images on which the scorecard's first two rows differ most, in both directions."""
    view, pair = analysis.by_group, best_first(analysis.headline.by_group)[:2]
    if len(pair) < 2 or not (tables := _outcomes(view, *pair)):
        return []
    gaps = (tables[0].mean(axis=1, skipna=False) - tables[1].mean(axis=1, skipna=False)).dropna()
    found = []
    for ahead, leads in zip(pair, (gaps, -gaps), strict=True):
        for image in leads[leads > 1e-9].nlargest(EACH_WAY).index:
            told = (_in_words(view, table.loc[image]) for table in tables)
            found.append(Differing(image, ahead, dict(zip(pair, told, strict=True))))
    return found


def _outcomes(view: Analysis, *pair: str) -> list[pd.DataFrame]:
    """For each of the two, whether each image is right in each measurement behind the verdict."""
    for worst in view.worst_cases[:1]:
        if set(pair) <= worst.models.keys():
            first, second = (worst.models[name].right for name in pair)
            radii = [radius for radius in first if radius and radius in second]
            titles = [
                "when clean",
                *(f"at {format_radius(r, worst.description.norm)}" for r in radii),
            ]
            parts = ((view.clean.models[name].right, worst.models[name].right) for name in pair)
            tables = (pd.concat([clean, right[radii]], axis=1) for clean, right in parts)
            return [table.set_axis(titles, axis=1) for table in tables]
    for grid in [grid for grid in view.grids if not grid.is_shifted][:1]:
        if set(pair) <= grid.models.keys() and (cells := grid.groups(*pair).get(grid.overall)):
            return [grid.table(name, cells) for name in pair]
    if set(pair) <= view.clean.models.keys() and view.has_clean:
        return [view.clean.models[name].right.set_axis(["when clean"], axis=1) for name in pair]
    return []


def _in_words(view: Analysis, right: pd.Series) -> str:
    good, bad = ("right", "wrong") if view.manifest.data.labelled else ("unchanged", "changed")
    if view.of_groups or not isinstance(right.index[0], str):
        return f"{good} in {right.mean():.0%} of the measurements"
    return f"still {good} {right.index[-1]}" if right.all() else f"{bad} {right.idxmin()}"
