"""The calibration error, the confident errors and the reliability plots."""

from functools import partial
from textwrap import fill
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brittle.analysis.analyse import Analysis
from brittle.analysis.calibration import BINS, CONFIDENT, Calibration
from brittle.report.figures import GRID, MOST_BANDS, run_styles
from brittle.report.formats import Handles, Section, Table
from brittle.report.tables import lookup, percent

TEXT = (
    "A model is well calibrated if, of the answers that it gives with 80% confidence, 80% are "
    "right. Its points then lie on the diagonal, and those below it are overconfident. The "
    f"calibration error is the mean gap between the two, over {BINS} bins of confidence."
)


def calibration_section(analysis: Analysis) -> list[Section]:
    """The section, if any model gives its confidence."""
    results, panels = {}, dict[str, dict[str, Calibration]]()
    for result, model, found in analysis.calibrations:
        if not analysis.trust.causes(result.description, [model]):
            results[result.description.title] = result
            panels.setdefault(result.description.title, {})[model] = found
    models = list({model: None for its in panels.values() for model in its})
    tables = []
    for metric, caption in (
        ("ece", "Calibration error in points"),
        (
            "confident_errors",
            f"% of the wrong answers that were given with {CONFIDENT:.0%} confidence or more",
        ),
    ):
        found_in = {title: lookup(analysis, result, metric) for title, result in results.items()}
        rows = {title: [percent(its.get((m,))) for m in models] for title, its in found_in.items()}
        tables.append(Table(f"calibration-{metric}", caption, models, rows, "Images", "upright"))
    drawings = {"calibration": partial(_reliability, analysis, panels)}
    return [Section("calibration", "Confidence", TEXT, tables, dict(drawings))] if panels else []


def _reliability(analysis: Analysis, panels: dict[str, dict[str, Calibration]], axes: Axes) -> None:
    figure, styles, across = cast(Figure, axes.figure), run_styles(analysis), min(len(panels), 2)
    down = -(-len(panels) // across)
    axes.remove()
    figure.set_layout_engine("constrained")
    figure.set_size_inches(6.4, 0.6 + 2.6 * down)
    handles: Handles = {}
    for index, (title, models) in enumerate(panels.items(), 1):
        panel = figure.add_subplot(down, across, index)
        panel.plot([0, 100], [0, 100], color="#999999", lw=1, ls="--")
        for model, found in models.items():
            bins, style = found.reliability(), styles[model]
            x, size = 100 * bins.x, 8 + 80 * (bins.n / bins.n.sum()) ** 0.5
            if len(models) <= MOST_BANDS:
                panel.vlines(x, 100 * bins.low, 100 * bins.high, color=style["color"], alpha=0.25)
            group = analysis.groups.group_of[model]
            handles[group] = panel.scatter(x, 100 * bins.value, size, lw=0, **style)
        panel.set_title(fill(title, 32), fontsize="medium")
        panel.set(xlabel="Confidence (%)", ylabel="Accuracy (%)", xlim=(0, 103), ylim=(-3, 103))
        panel.grid(color=GRID)
        panel.set_axisbelow(True)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=2, frameon=False)
