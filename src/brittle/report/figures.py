"""Figures, with one colour and one marker a model throughout."""

import io
import warnings
from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from brittle.radii import NORM_NAMES, format_radius
from brittle.report.analysis import Analysis
from brittle.report.curves import Curve
from brittle.report.statistics import wilson

# Okabe and Ito's colours, which colour-blind readers can tell apart, without their pale yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
MARKERS = "os^DvP"
STYLE: Any = {
    "text.parse_math": False,  # a $ in a model's name is text
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "brittle",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
UNDATED: Any = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}

Drawing = Callable[[Axes], dict[str, Any]]  # draws, and returns the legend's handles by name


class Look(NamedTuple):
    color: str
    marker: str


def looks(models: Iterable[str]) -> dict[str, Look]:
    return dict(zip(models, map(Look, cycle(COLOURS), cycle(MARKERS)), strict=False))


def render(draw: Drawing) -> dict[str, bytes]:
    """The figure as PNG, PDF and SVG."""
    with mpl.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(6.4, 3.4))
        axes = figure.subplots()
        if handles := draw(axes):
            axes.legend(
                handles.values(), handles, frameon=False, loc="upper center",
                bbox_to_anchor=(0.5, -0.18), ncols=2 if len(handles) > 3 else 1,
            )  # fmt: skip
        files = {}
        for kind, metadata in UNDATED.items():
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=160, bbox_inches="tight", metadata=metadata)
            files[kind] = content.getvalue()
    return files


def radius_axes(axes: Axes, norm: str) -> float:
    """Label the axes, and return the factor from pixel units to the axis's."""
    axes.set_xlabel(f"{NORM_NAMES[norm]} radius" + (" (×1/255)" if norm == "linf" else ""))
    axes.set_ylabel("Accuracy (%)")
    axes.set_ylim(-3, 103)
    axes.grid(axis="y", color="#e5e5e5")
    axes.set_axisbelow(True)
    return 255 if norm == "linf" else 1


def accuracy_against_radius(analysis: Analysis, curve: Curve, axes: Axes) -> dict[str, Any]:
    scale = radius_axes(axes, curve.about.norm)
    clean = analysis.values(analysis.clean, "accuracy").fillna({"eps": 0.0})
    values, look, handles = analysis.values(curve, "accuracy"), looks(analysis.manifest.models), {}
    for model in curve.models:
        points = [t.loc[t.model == model, ["eps", "value", "low", "high"]] for t in (clean, values)]
        radius, value, low, high = np.concatenate(points).astype(float).T
        (handles[model],) = axes.plot(
            scale * radius, 100 * value, markersize=5, **look[model]._asdict()
        )
        axes.fill_between(
            scale * radius, 100 * low, 100 * high, color=look[model].color, alpha=0.14, lw=0
        )
    ticks = [scale * radius for radius in curve.radii if radius]
    if ticks and ticks[-1] > 8 * ticks[0]:
        axes.set_xscale("symlog", linthresh=ticks[0], linscale=0.4)
        axes.xaxis.set_minor_locator(NullLocator())
    ticks = ticks[:: 1 + len(ticks) // 10]
    axes.set_xticks([0, *ticks], ["clean", *(f"{tick:.3g}" for tick in ticks)])
    return handles


def whole_curve(analysis: Analysis, curve: Curve, axes: Axes) -> dict[str, Any]:
    """Accuracy at every radius, from each image's least distance."""
    scale = radius_axes(axes, curve.about.norm)
    look, handles = looks(analysis.manifest.models), {}
    known = {m: np.sort(d.dropna()) for m, d in curve.distances.items() if d.notna().any()}
    found = [d for distances in known.values() for d in distances if 0 < d < np.inf] or [1 / scale]
    radii = np.linspace(0, 1.05 * np.quantile(found, 0.98, method="higher"), 400)
    for model, distances in known.items():
        count = len(distances)
        right = count - np.searchsorted(distances, radii, side="right")
        low, high = 100 * np.array([wilson(k, count) for k in right]).T
        style = look[model]._asdict()
        (handles[model],) = axes.plot(
            scale * radii, 100 * right / count, markevery=50, markersize=5, **style
        )
        axes.fill_between(scale * radii, low, high, color=look[model].color, alpha=0.14, lw=0)
    axes.set_title("From each image's least distance", fontsize="medium")
    return handles


def ranked_classes(analysis: Analysis, curve: Curve, radius: float, axes: Axes) -> dict[str, Any]:
    radius_axes(axes, curve.about.norm)
    axes.set_xlabel("Classes, from each model's most robust to its least")
    axes.set_title(f"At {format_radius(radius, curve.about.norm)}", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    values, look, handles = (
        analysis.values(curve, "class_accuracy"),
        looks(analysis.manifest.models),
        {},
    )
    for model, rows in values[values.eps == radius].groupby("model", sort=False):
        rows, rank = rows.sort_values(["value", "n"], ascending=False), np.arange(1, len(rows) + 1)
        style = {"markevery": 1 + len(rows) // 20, "markersize": 5, **look[model]._asdict()}
        (handles[model],) = axes.plot(rank, 100 * rows.value, **style)
        axes.fill_between(
            rank, 100 * rows.low, 100 * rows.high, color=look[model].color, alpha=0.14, lw=0
        )
    return handles
