"""The tables that people read, made from the summary."""

from collections.abc import Iterator, Sized
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import numpy as np

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve
from brittle.analysis.grids import Grid
from brittle.analysis.groups import deviation_in
from brittle.analysis.mistakes import confusions
from brittle.analysis.trust import Result
from brittle.core.radii import format_distance, format_radius
from brittle.report.formats import BLANK, NO_FIGURE, Cell, Table

EXTREMES = 5  # classes shown from each end of a long ranking
LONG = 20  # rows


def percent(row: Any, images: int | None = None) -> Cell:
    """Format a summary row as a percentage and its interval, with n if that isn't `images`."""
    if row and row.withheld:
        return NO_FIGURE
    if row is None or not row.n:
        return BLANK if row is None else Cell("–", "n = 0")
    count = f", n = {row.n}" if row.n != images else ""
    spread = "" if np.isnan(deviation_in(row)) else f" ± {100 * row.deviation:.1f}"
    to = " to " if row.low < 0 else "–"
    interval = f"{100 * row.low:.1f}{to}{100 * row.high:.1f}"
    return Cell(f"{100 * row.value:.1f}{spread}", interval + count)


def lookup(analysis: Analysis, result: Result, metric: str, *keys: str) -> dict[Any, Any]:
    """Index a metric's summary rows by model and these columns. A missing radius becomes 0."""
    rows = analysis.values(result, metric).fillna({"eps": 0.0})
    withheld = [
        bool(analysis.trust.causes(result.description, analysis.members[model], source))
        for model, source in zip(rows.model, rows.source, strict=True)
    ]
    found = rows.assign(withheld=withheld).itertuples()
    return {(row.model, *(getattr(row, key) for key in keys)): row for row in found}


def _radii(curve: Curve) -> list[str]:
    return [format_radius(radius, curve.description.norm) for radius in curve.radii]


def accuracy(analysis: Analysis, curve: Curve) -> Table:
    found = lookup(analysis, curve, "accuracy", "eps")
    rows = {}
    for model, scores in curve.models.items():
        images = len(scores.right)
        cells = [percent(found.get((model, radius)), images) for radius in curve.radii]
        rows[model] = [*cells, Cell(str(images))]
    columns = _radii(curve) if curve.description.norm else [analysis.accuracy.capitalize()]
    caption = f"{curve.heading}: {analysis.accuracy} in %, with 95% intervals"
    return Table(curve.description.key, caption, [*columns, "Images"], rows)


def hit_rates(analysis: Analysis, curve: Curve) -> Table:
    found = lookup(analysis, curve, "hit_rate", "eps")
    rows = {model: [percent(found.get((model, r))) for r in curve.radii] for model in curve.models}
    caption = (
        f"{curve.heading}: % that reached the target, of the images that are right when clean "
        "and of another class"
    )
    return Table(f"{curve.description.key}-hits", caption, _radii(curve), rows)


def distances(analysis: Analysis, curve: Curve) -> Table:
    norm = curve.description.norm

    def cell(row: Any) -> Cell:
        value, low, high = (format_distance(v, norm) for v in (row.value, row.low, row.high))
        return Cell(value, f"{low}–{high}, n = {row.n}") if row.n else BLANK

    metrics = ("median_distance", "mean_distance", "not_found")
    median, mean, missed = (lookup(analysis, curve, metric) for metric in metrics)
    rows = {
        key[0]: [NO_FIGURE] * len(metrics)
        if median[key].withheld
        else [cell(median[key]), cell(mean[key]), Cell(f"{missed[key].value:.0f}")]
        for key in median
    }
    caption = (
        f"{curve.heading}: least distance found. The median is over images right when clean; "
        "the mean counts clean errors as 0, and leaves out images with no example"
    )
    return Table(
        f"{curve.description.key}-distances", caption, ["Median", "Mean", "No example"], rows
    )


def attack_counts(analysis: Analysis, curve: Curve) -> Table:
    broken = lookup(analysis, curve, "broken", "condition", "eps")
    alone = lookup(analysis, curve, "broken_alone", "condition", "eps")

    def cell(model: str, attack: str, radius: float) -> Cell:
        if (key := (model, attack, radius)) not in broken:
            return BLANK
        # A stage that only some models get, as a remedy, is known by its examples alone.
        named = any(attack in other.description.attacks for other in analysis.all_attacks)
        ran = any(
            other.covers(radius)
            and model in other.models
            and (
                attack in other.description.attacks
                if named
                else attack in other.models[model].breaks
            )
            for other in analysis.all_attacks
            if other.description.norm == curve.description.norm
        )
        return Cell(f"{broken[key].value:.0f}{'' if ran else '*'}", f"{alone[key].value:.0f}")

    rows = {
        f"{model} · {attack}": [cell(model, attack, radius) for radius in curve.radii]
        for model, scores in curve.models.items()
        for attack in scores.breaks
    }
    caption = f"{curve.heading}: images that each attack broke (and that no other did)"
    if any("*" in cell.value for cells in rows.values() for cell in cells):
        caption += ". * It didn't run at this radius, so only its examples from others count"
    name = f"{curve.description.key}-attacks"
    return Table(name, caption, _radii(curve), rows, "Model · attack", "upright")


def png_survival(analysis: Analysis, curve: Curve) -> Table:
    found = lookup(analysis, curve, "png_survival", "eps")
    radii, columns = curve.radii, _radii(curve)
    if curve.description.kind == "distance":
        radii, columns = [0.0], ["Still fooling"]
    rows = {model: [percent(found.get((model, r))) for r in radii] for model in curve.models}
    caption = f"{curve.heading}: % of the exported examples that still succeed as 8-bit PNG"
    return Table(f"{curve.description.key}-png", caption, columns, rows)


def queries(analysis: Analysis, curve: Curve) -> Table:
    mean, fooled = (lookup(analysis, curve, metric, "eps") for metric in ("mean_queries", "fooled"))
    columns = ["Mean queries"]
    rows = {model: [number(mean.get((model, 0.0)), 0)] for model in curve.models}
    if curve.description.kind != "distance":
        columns = [f"{title} at {r}" for r in _radii(curve) for title in ("% fooled", *columns)]
        rows = {model: [] for model in curve.models}
        for key in product(curve.models, curve.radii):
            rows[key[0]] += [percent(fooled.get(key)), number(mean.get(key), 0)]
    caption = f"{curve.heading}: the queries that a successful search made"
    if curve.description.counted == "probes":
        caption += ", counted as its authors do, without the label tests"
    return Table(f"{curve.description.key}-queries", caption, columns, rows)


def by_class(analysis: Analysis, curve: Curve, radius: float, name: str) -> Iterator[Table]:
    models, at = list(curve.models), f"at {format_radius(radius, curve.description.norm)}"
    found = lookup(analysis, curve, "class_accuracy", "condition", "eps")
    values = analysis.values(curve, "class_accuracy")
    means = values[values.eps == radius].groupby("condition").value.mean()
    ranked = {
        f"{rank}. {title}": [percent(found.get((model, title, radius))) for model in models]
        for rank, title in enumerate(means.sort_values(ascending=False, kind="stable").index, 1)
    }
    caption = f"Classes from most to least robust {at}: {analysis.accuracy} in %"
    table = Table(f"{name}-classes", caption, models, ranked, "Class", "upright")
    if len(ranked) > 2 * EXTREMES:
        ends = dict([*ranked.items()][:EXTREMES] + [*ranked.items()][-EXTREMES:])
        caption += ", first and last"
        yield replace(table, name=f"{name}-extremes", caption=caption, rows=ends)
        table = replace(table, layout="collapsed")
    yield table

    if len(models) > 1 and not analysis.of_groups:
        for metric, digits, caption in (
            ("cosine_similarity", 3, f"Cosine similarity of the class accuracies {at}"),
            ("classes_won", 0, f"Classes, of {len(ranked)}, where the row beats the column {at}"),
        ):
            pairs = lookup(analysis, curve, metric, "condition", "eps")
            rows = {a: [number(pairs.get((a, b, radius)), digits) for b in models] for a in models}
            yield Table(f"{name}-{metric}", caption, models, rows, layout="upright")


def number(row: Any, digits: int) -> Cell:
    if row and row.withheld:
        return NO_FIGURE
    if row is None or np.isnan(row.value):
        return BLANK
    return Cell(f"{row.value:.{digits}f}", f"{row.low:.{digits}f}–{row.high:.{digits}f}")


def by_condition(
    analysis: Analysis, grid: Grid, metric: str, conditions: list[str], name: str, corner: str
) -> Table:
    found, models = lookup(analysis, grid, metric, "condition"), list(grid.models)
    images = max(len(grid.images(model)) for model in models)
    rows = {c: [percent(found.get((model, c)), images) for model in models] for c in conditions}
    measured = metric.replace("_", " ").replace("accuracy", analysis.accuracy)
    caption = f"{grid.description.title}, {images} images: {measured} in %"
    return Table(name, caption, models, rows, corner, upright_unless_long(rows))


def upright_unless_long(rows: Sized) -> Literal["upright", "collapsed"]:
    return "collapsed" if len(rows) > LONG else "upright"


def mistaken_for(analysis: Analysis, attacked: bool) -> Iterator[Table]:
    """Yield a table of each class's commonest mistake, if any mistake was made."""
    found = confusions(analysis, attacked)
    models = [name for name in analysis.by_group.members if name in set(found.model)]
    cells = {
        (row.actual, row.model): Cell(row.taken_for, f"{row.times} of {row.images}")
        for row in found.itertuples()
    }
    most_first = found.groupby("actual").times.sum().sort_values(ascending=False, kind="stable")
    rows = {name: [cells.get((name, m), BLANK) for m in models] for name in most_first.index}
    name, when = ("attacked", "under attack") if attacked else ("clean", "on clean images")
    caption = f"Each class's commonest mistake {when}, and how often it was made"
    if analysis.by_group.of_groups:
        caption += ", over a group's members"
    if rows:
        yield Table(f"mistakes-{name}", caption, models, rows, "Class", upright_unless_long(rows))
