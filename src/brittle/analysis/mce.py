"""Mean corruption error: a model's errors as a share of a baseline's, in %."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from brittle.analysis.grids import OVERALL, Cell, Grid, family
from brittle.analysis.statistics import bootstrap
from brittle.analysis.summary import Row, Value, row
from brittle.core.records import RELEASED
from brittle.distortions.alexnet import STANDARD, alexnet_error
from brittle.store.manifest import Manifest

RELEASED_IMAGES = 50_000


def mce_rows(grid: Grid, manifest: Manifest) -> Iterator[Row]:
    """Yield each model's mCE. `condition` names the baseline and any departure from ImageNet-C."""
    named = grid.description.view["baseline"]
    for model in grid.models:
        cells = grid.groups(model)[OVERALL]
        errors = _errors(grid, model, cells)
        if named in grid.models:
            errors, theirs = errors.align(_errors(grid, named, cells), "inner", axis=0)
        elif named == "alexnet" or (not named and _on_imagenet(manifest, model)):
            published = pd.Series([alexnet_error(cell.condition) for cell in cells])
            theirs = 0 * errors + published.groupby([family(cell) for cell in cells]).mean()
        else:
            continue
        if len(errors) and theirs.sum().all():
            differs = "; ".join(_differences(manifest, cells, len(errors)))
            condition = (named or "alexnet") + (f" ({differs})" if differs else "")
            yield row(
                grid.description, model, mce(errors.to_numpy(), theirs.to_numpy()), None, condition
            )


def mce(errors: NDArray[np.float64], baseline: NDArray[np.float64]) -> Value:
    """The mCE of two images × corruptions arrays, with a bootstrap interval over the images."""

    def statistic(weights: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(100 * np.mean((weights @ errors) / (weights @ baseline).clip(1e-12), 1))

    return Value("mce", *bootstrap(statistic, len(errors)), len(errors))


def _errors(grid: Grid, model: str, cells: list[Cell]) -> pd.DataFrame:
    """Each image's error under each corruption, averaged over the severities."""
    wrong = 1 - grid.table(model, cells).dropna()
    return wrong.T.groupby([family(cell) for cell in cells]).mean().T


def _on_imagenet(manifest: Manifest, model: str) -> bool:
    return manifest.models[model].outputs == 1000 and manifest.data.labelled


def _differences(manifest: Manifest, cells: list[Cell], images: int) -> Iterator[str]:
    names = {family(cell) for cell in cells}
    if manifest.data.kind != RELEASED:
        yield "generated corruptions on this run's images, not ImageNet-C's files"
    elif images != RELEASED_IMAGES:
        yield f"{images} of ImageNet-C's {RELEASED_IMAGES} images"
    if names != set(STANDARD):
        extra = len(names - set(STANDARD))
        standard = f"{len(names) - extra} of its 15 corruptions"
        yield f"{standard}, and {extra} extra" if extra else standard
    if len(cells) != 5 * len(names):
        yield "not all 5 severities"
