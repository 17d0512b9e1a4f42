"""Figures, with one colour and one marker a model throughout."""

import itertools
from collections.abc import Iterable, Iterator
from colorsys import hsv_to_rgb
from textwrap import fill
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from brittle.analysis.analyse import Analysis
from brittle.analysis.curves import Curve
from brittle.analysis.statistics import wilson
from brittle.analysis.trust import Result
from brittle.core.radii import NORMS, format_radius
from brittle.report.formats import Handles

# Okabe and Ito's colours without their pale yellow, then some of Paul Tol's. Both sets are made for
# colour-blind readers, and the markers tell apart any that are still close.
COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333",
    "#882255", "#999933", "#332288", "#999999", "#117733",
)  # fmt: skip
GRID = "#e5e5e5"
MARKERS = "os^DvPX<>p*"
MOST_BANDS = 8  # lines; more shaded intervals than this hide each other
ENDS = 3  # the lines that keep their colour at each end, when there are more than colours
Styles = dict[str, dict[str, Any]]


def model_styles(models: Iterable[str]) -> Styles:
    styles = zip(models, _colours(), itertools.cycle(MARKERS))
    return {model: {"color": colour, "marker": marker} for model, colour, marker in styles}


def _colours() -> Iterator[str]:
    yield from COLOURS
    for index in itertools.count():  # steps of the golden ratio keep neighbours' hues apart
        yield to_hex(hsv_to_rgb(0.618 * index % 1, 0.7, (0.85, 0.6)[index % 2]))


def run_styles(analysis: Analysis) -> Styles:
    """A style for each model or group. Members have their group's."""
    styles = model_styles(analysis.by_group.members)
    return {model: styles[group] for model, group in analysis.groups.group_of.items()} | styles


def band(
    axes: Axes, x: Any, rows: Any, scale: float = 100, shade: bool = True, **style: Any
) -> Any:
    """Draw a line through the rows' values, with their intervals shaded."""
    value, low, high = (scale * np.asarray(rows[key], float) for key in ("value", "low", "high"))
    if shade:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.14, lw=0)
    return axes.plot(x, value, markersize=5, **style)[0]


def with_members(analysis: Analysis, result: Result, metric: str) -> pd.DataFrame:
    """The summary rows, and for groups their members' too, which have a `member`."""
    values = analysis.values(result, metric)
    return (
        pd.concat([values, analysis.member_values(result, metric)])
        if analysis.of_groups
        else values
    )


def bands(
    axes: Axes, analysis: Analysis, values: pd.DataFrame, scale: float = 100, **line: Any
) -> Handles:
    """Draw a band for each model in these summary rows, along their added column `x`.

    Members are points. Among very many lines, only the highest and the lowest are named.
    """
    styles, handles = run_styles(analysis), {}
    if "member" in values:
        for group, rows in values[values.member.notna()].groupby("model"):
            axes.plot(rows.x, scale * rows.value, ".", ms=3.5, alpha=0.6, c=styles[group]["color"])
        values = values[values.member.isna()]
    models = values.groupby("model", sort=False)
    ranked = list(models.value.mean().sort_values(ascending=False, kind="stable").index)
    middle = ranked[ENDS:-ENDS] if len(ranked) > len(COLOURS) else []
    line |= {"scale": scale, "shade": len(ranked) <= MOST_BANDS}
    for model, rows in models:
        style = {"color": "#c4c9cf", "lw": 0.8, "zorder": 1} if model in middle else styles[model]
        handles[model] = band(axes, rows.x, rows, **style, **line)
    if not middle:
        return handles
    others = {f"{len(middle)} others": handles[middle[0]]}
    return {model: handles[model] for model in ranked if model not in middle} | others


def dots(
    axes: Axes, analysis: Analysis, values: pd.DataFrame, names: list[str], label: str
) -> Handles:
    """Draw each model's value and interval under each of these conditions. Members are ticks."""
    members = values[values.member.notna()] if "member" in values else values[:0]
    values = values[values.member.isna()] if "member" in values else values
    models, styles, handles = list(dict.fromkeys(values.model)), run_styles(analysis), {}
    height = 2 + len(names) * (0.14 + 0.04 * len(models))
    cast(Figure, axes.figure).set_size_inches(6.4, height)
    for model, offset in zip(models, np.linspace(-0.4, 0.4, len(models) + 2)[1:], strict=False):
        rows = values[values.model == model].set_index("condition").reindex(names)
        y, style = np.arange(len(names)) + offset, styles[model]
        axes.hlines(y, 100 * rows.low, 100 * rows.high, color=style["color"], lw=1, alpha=0.5)
        points = members[(members.model == model) & members.condition.isin(names)]
        at = points.condition.map(names.index).astype(float) + offset
        axes.plot(100 * points.value, at, "|", ms=4, alpha=0.6, color=style["color"])
        (handles[model],) = axes.plot(100 * rows.value, y, ls="", ms=4, **style)
    axes.set_yticks(range(len(names)), [fill(name, 40, max_lines=2) for name in names])
    axes.set(xlabel=label, xlim=(0, 100), ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x", color=GRID)
    return handles


def panels(axes: Axes, pictures: dict[str, Any], scale: str = "", **style: Any) -> None:
    """Draw pictures side by side in place of `axes`. `scale` labels their shared colour bar."""
    figure, across = cast(Figure, axes.figure), min(len(pictures), 4 if len(pictures) <= 16 else 6)
    down = -(-len(pictures) // across)
    axes.remove()
    figure.set_layout_engine("constrained")
    figure.set_size_inches(2 * across + bool(scale), 2.2 * down)
    drawn = []
    for index, (title, picture) in enumerate(pictures.items(), 1):
        panel = figure.add_subplot(down, across, index)
        drawn.append(panel.imshow(picture, **style))
        panel.set_title(fill(title, 24), fontsize="small")
        panel.tick_params(labelsize="x-small")
        if "extent" not in style:
            panel.set_axis_off()
    if scale:
        figure.colorbar(drawn[0], ax=figure.axes, label=scale, shrink=0.8 / down**0.5)


def _fraction(norm: str) -> str:
    return f" (×1/{NORMS[norm].scale})" if NORMS[norm].scale > 1 else ""


def percent_axes(axes: Axes, xlabel: str, measured: str) -> None:
    axes.set(
        xlabel=xlabel,
        ylabel=f"{measured[0].upper()}{measured[1:]} (%)",
        ylim=(-3, 103),
        axisbelow=True,
    )
    axes.grid(axis="y", color=GRID)


def _radius_axes(axes: Axes, analysis: Analysis, norm: str) -> float:
    """Label the axes, and return the factor from pixel units to the axis's."""
    label = NORMS[norm].meaning or f"{NORMS[norm].title} radius{_fraction(norm)}"
    percent_axes(axes, label, analysis.accuracy)
    return NORMS[norm].scale


def radius_ticks(axes: Axes, analysis: Analysis, curve: Curve) -> float:
    """Mark the clean images and the curve's radii, and return the factor to the axis's units."""
    scale = _radius_axes(axes, analysis, curve.description.norm)
    ticks = [scale * radius for radius in curve.radii if radius]
    if ticks and ticks[-1] > 8 * ticks[0]:
        axes.set_xscale("symlog", linthresh=ticks[0], linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())
    ticks = ticks[:: 1 + len(ticks) // 10]
    axes.set_xticks([0, *ticks], ["clean", *(f"{tick:.3g}" for tick in ticks)])
    return scale


def accuracy_against_radius(analysis: Analysis, curve: Curve, axes: Axes) -> Handles:
    scale = radius_ticks(axes, analysis, curve)
    values = pd.concat(
        [with_members(analysis, each, "accuracy") for each in (analysis.clean, curve)]
    )
    values = values[values.model.isin(curve.models)]
    return bands(axes, analysis, values.assign(x=scale * values.eps.fillna(0.0)))


def whole_curve(analysis: Analysis, curve: Curve, axes: Axes) -> Handles:
    """Draw the accuracy at every radius, computed from each image's least distance."""
    scale = _radius_axes(axes, analysis, curve.description.norm)
    models = analysis.by_model
    each = next(c for c in models.curves if c.description.key == curve.description.key).distances
    known = {m: np.sort(d.dropna()) for m, d in each.items() if d.notna().any()}
    found = [d for distances in known.values() for d in distances if 0 < d < np.inf] or [1 / scale]
    radii = np.linspace(0, 1.05 * np.quantile(found, 0.98, method="higher"), 200)
    axes.set_title("From each image's least distance", fontsize="medium")
    tables = []
    for model, distances in known.items():
        count, group = len(distances), models.groups.group_of[model]
        right = count - np.searchsorted(distances, radii, side="right")
        low, high = np.array([wilson(k, count) for k in right]).T
        rows = {"x": scale * radii, "value": right / count, "low": low, "high": high, "n": count}
        if not analysis.of_groups:
            tables.append(pd.DataFrame(rows | {"model": model}))
        elif model in analysis.members[group]:
            tables.append(pd.DataFrame(rows | {"model": group, "metric": "accuracy"}))
            axes.plot(
                rows["x"], 100 * right / count, lw=0.4, c=run_styles(analysis)[group]["color"]
            )
    if not tables:
        return {}
    values = pd.concat(tables)
    if analysis.of_groups:
        values = analysis.groups.pooled(values, ["model", "metric", "x"])
    return bands(axes, analysis, values, markevery=25)


def ranked_classes(analysis: Analysis, curve: Curve, radius: float, axes: Axes) -> Handles:
    percent_axes(axes, "Classes, from each model's most robust to its least", analysis.accuracy)
    axes.set_title(f"At {format_radius(radius, curve.description.norm)}", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    values = analysis.values(curve, "class_accuracy")
    values = values[values.eps == radius].sort_values(["value", "n"], ascending=False)
    values = values.assign(x=values.groupby("model").cumcount() + 1)
    handles = bands(axes, analysis, values, markevery=1 + values.x.nunique() // 20)
    return {model: handles[model] for model in curve.models if model in handles} | handles


def against_queries(analysis: Analysis, curve: Curve, metric: str, axes: Axes) -> Handles:
    norm, values = curve.description.norm, with_members(analysis, curve, metric)
    if metric == "fooled_by_queries":
        values, scale = values[values.eps == curve.radii[-1]], 100
        percent_axes(axes, "", f"Fooled within {format_radius(curve.radii[-1], norm)}")
    else:
        scale = NORMS[norm].scale
        axes.set_ylabel(f"Median {NORMS[norm].title} distance" + _fraction(norm))
        if np.isfinite(values.value).any():
            axes.set_yscale("log")
    axes.set(xlabel="Queries", xscale="log")
    values = values.assign(x=values.condition.astype(int))
    return bands(axes, analysis, values, scale=scale, markevery=3)


def against_passes(analysis: Analysis, curve: Curve, axes: Axes) -> Handles:
    """Draw accuracy against the passes spent as the effort rises. A flat end has converged."""
    over = " over the radii" if len(curve.radii) > 1 else ""
    label = f"{analysis.accuracy.capitalize()}{over} (%)"
    axes.set(xlabel="Passes an image, as the effort rises", ylabel=label)
    axes.set_title("A curve that ends flat has converged", fontsize="medium")
    axes.grid(axis="y", color=GRID)
    accuracy, passes = (
        analysis.values(curve, f"{name}_by_effort") for name in ("accuracy", "passes")
    )
    # The same images are behind every point, so their sampling error would only hide the slope.
    values = accuracy.assign(x=passes.value.to_numpy(), low=accuracy.value, high=accuracy.value)
    return bands(axes, analysis, values)
