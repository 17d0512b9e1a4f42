"""The sections on frequency: filters, Fourier heat maps, and the spectra of perturbations."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import Grid, family
from brittle.analysis.spectra import Spectra
from brittle.distortions.spectrum import mask
from brittle.report.figures import bands, panels, percent_axes, with_members
from brittle.report.formats import Handles, Section, Table
from brittle.report.tables import by_condition, lookup, percent


def filters_section(analysis: Analysis, grid: Grid) -> Section:
    key, sides = grid.description.key, analysis.manifest.data.shape[1:]
    section, masks = Section(key, grid.description.title, grid.description.method, []), {}
    for kind in dict.fromkeys(map(family, grid.cells)):
        name, conditions = f"{key}-{kind}", [c.condition for c in grid.cells if family(c) == kind]
        table = by_condition(analysis, grid, "accuracy", conditions, name, "Filter/bandwidth")
        section.tables.append(table)
        section.drawings[name] = partial(_against_bandwidth, analysis, grid, kind)
        for condition in conditions[len(conditions) // 2 :: 2]:
            kept = mask(kind, _bandwidth(condition), *sides)
            masks[f"{condition}: white is kept"] = np.fft.fftshift(kept)
    draw = partial(panels, pictures=masks, cmap="gray", vmin=0, vmax=1, extent=_extent(*sides))
    section.drawings[f"{key}-masks"] = draw
    return section


def _bandwidth(condition: str) -> int:
    return int(condition.partition("/")[2])


def _extent(height: float, width: float) -> tuple[float, ...]:
    return (-width / 2, width / 2, height / 2, -height / 2)


def _against_bandwidth(analysis: Analysis, grid: Grid, kind: str, axes: Axes) -> Handles:
    label = f"{kind.replace('_', '-').capitalize()} bandwidth (cycles an image)"
    percent_axes(axes, label, analysis.accuracy)
    values = with_members(analysis, grid, "accuracy")
    values = values[values.condition.str.startswith(f"{kind}/")]
    return bands(axes, analysis, values.assign(x=values.condition.map(_bandwidth)))


def fourier_section(analysis: Analysis, grid: Grid) -> Section:
    key, error = grid.description.key, lookup(analysis, grid, "error", "condition")
    waves = {p.condition: tuple(map(int, p.condition.split(","))) for p in grid.cells}
    condition = {(sign * u, sign * v): name for name, (u, v) in waves.items() for sign in (1, -1)}
    downs, acrosses = (sorted({wave[axis] for wave in condition}) for axis in (0, 1))
    maps = {
        m: np.array([[100 * error[m, condition[u, v]].value for v in acrosses] for u in downs])
        for m in grid.models
    }
    # Half a cell beyond the outermost frequencies.
    spans = (2 * max(axis[-1], 1) * len(axis) / max(len(axis) - 1, 1) for axis in (downs, acrosses))
    extent = _extent(*spans)
    draw = partial(panels, pictures=maps, scale="Error (%)", vmin=0, vmax=100, extent=extent)

    means = [lookup(analysis, grid, metric) for metric in ("clean_error", "mean_error")]
    rows = {model: [percent(found[(model,)]) for found in means] for model in grid.models}
    tables = [
        Table(key, f"{grid.description.title}: error in %", ["Clean", "Mean over the map"], rows),
        by_condition(analysis, grid, "error", list(waves), f"{key}-each", "Cycles down, across"),
    ]
    return Section(key, grid.description.title, grid.description.method, tables, {key: draw})


def spectra_section(analysis: Analysis, spectra: Spectra) -> Section:
    description, shares = spectra.description, lookup(analysis, spectra, "high_frequency_share")
    key = f"{description.study}-spectrum"
    rows = {model: [percent(row)] for (model,), row in shares.items()}
    caption = f"{description.title}: % of the energy above half the highest frequency"
    # Against white noise, whose energy is the same in every bin.
    maps = {model: its.mean(0) * its[0].size for model, its in spectra.models.items()}
    extent, norm = _extent(*analysis.manifest.data.shape[1:]), LogNorm(0.1, 10, clip=True)
    scale = "Energy (white noise is 1)"
    draw = partial(panels, pictures=maps, scale=scale, norm=norm, extent=extent)
    table = Table(key, caption, ["High frequencies"], rows)
    return Section(key, description.title, description.method, [table], {key: draw})
