"""The toy experiment's pictures: the paper's Figures 2 and 3, and the margin against the shift."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from brittle.paper.toy.store import ATTACKS, CLASSES, Pixels
from brittle.report.figures import GRID, band, model_styles
from brittle.report.formats import Drawing, Handles

Perturbations = dict[str, dict[tuple[str, int], Pixels]]  # by network, then attack and label


def toy_drawings(
    images: Pixels, perturbations: Perturbations, shifted: pd.DataFrame, attacks: Sequence[str]
) -> dict[str, Drawing]:
    drawings: dict[str, Drawing] = {"toy-images": partial(_images, images)}
    if perturbations:
        for attack in attacks:
            drawings[f"toy-{attack}"] = partial(_perturbations, images, perturbations, attack)
        drawings["toy-shifts"] = partial(_margins, shifted)
    return drawings


def _images(images: Pixels, axes: Axes) -> None:
    _grid(axes, [list(images)], CLASSES, [""])
    axes.set_title("The two training images", fontsize="medium")


def _perturbations(images: Pixels, perturbations: Perturbations, attack: str, axes: Axes) -> None:
    tiles = [
        [_magnified(changes.get((attack, label)), image) for changes in perturbations.values()]
        for label, image in enumerate(images)
    ]
    _grid(axes, tiles, list(perturbations), [f"on the\n{name}" for name in CLASSES])
    title = f"{ATTACKS[attack]}'s perturbations for one seed, each magnified around grey"
    if any((attack, i) not in c for c in perturbations.values() for i in range(len(images))):
        title += "\nA gap means that it found no example"
    axes.set_title(title, fontsize="medium")


def _magnified(change: Pixels | None, image: Pixels) -> Pixels:
    if change is None:
        return np.ones_like(image)
    # Scaled to its largest value, a few pixels would hide the pattern in all the others.
    peak = np.quantile(np.abs(change[change != 0]), 0.999)
    picture: Pixels = (0.5 + 0.5 * change / peak).clip(0, 1)
    return picture


def _grid(
    axes: Axes, tiles: list[list[Pixels]], columns: Sequence[str], rows: Sequence[str]
) -> None:
    size = tiles[0][0].shape[-1]
    gap = max(1, size // 32)
    border = ((0, 0), (gap, gap), (gap, gap))
    sheet = np.block([[np.pad(tile, border, constant_values=1) for tile in row] for row in tiles])
    # Vector files keep every pixel: resampling would draw false stripes on these fine patterns.
    axes.imshow(sheet.transpose(1, 2, 0), interpolation="none")
    axes.set_xticks((size + 2 * gap) * (np.arange(len(columns)) + 0.5), columns)
    axes.set_yticks((size + 2 * gap) * (np.arange(len(rows)) + 0.5), rows)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _margins(shifted: pd.DataFrame, axes: Axes) -> Handles:
    styles, handles = model_styles(shifted.model.unique()), {}
    for model, rows in shifted.groupby("model", sort=False):
        kept = rows.groupby("shift").kept.agg(value="mean", low="min", high="max")
        handles[model] = band(axes, kept.index, kept, **styles[model])
    xlabel = "The stripe's shift from the centre (pixels)"
    axes.set(xlabel=xlabel, ylabel="Margin kept (%)", axisbelow=True)
    axes.set_title("Mean and range over the seeds", fontsize="medium")
    axes.grid(axis="y", color=GRID)
    return handles
