"""paper.csv: each of the paper's values, with this run's beside it."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from brittle.analysis.analyse import Analysis
from brittle.analysis.grids import family
from brittle.analysis.withholding import WITHHELD
from brittle.core.aliases import ALIASES
from brittle.core.radii import parse_radii
from brittle.distortions.alexnet import STANDARD
from brittle.paper.agreement import agrees
from brittle.paper.evidence import Evidence

NOT_RUN = "not run"
NO_RESULT, NOT_IN_RUN = "this folder has no such result for", "was not in the run"
SCORING_SLIP = (
    "the paper's values for a Mixer under universal perturbations very probably come from a "
    "scoring slip, and are no target"
)
# The paper's name for each metric: ours, and the factor to its units.
METRICS = {
    "accuracy %": ("accuracy", 100),
    "error %": ("error", 100),
    "success %": ("fooled", 100),
    "mean L2": ("mean_distance", 1),
    "mean queries": ("mean_queries", 1),
    "mCE": ("mce", 1),
    "parameters (millions)": ("parameters", 1),
}
ALIAS_OF = {alias.title: name for name, alias in ALIASES.items()}


class NotRun(Exception):
    """This folder has no result for a published value. The message says why."""


def side_by_side(evidence: Evidence) -> pd.DataFrame:
    with files(__package__).joinpath("published.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file, keep_default_na=False).rename(columns={"value": "published"})
    found = pd.DataFrame([_measured(evidence, row) for row in table.itertuples()])
    table = table.join(found.reindex(columns=["value", "low", "high", "n", "note"]))
    table.insert(len(table.columns) - 1, "difference", table.value - table.published)
    return table.assign(agrees=agrees(table)).astype({"n": "Int64"})


def names_in_run(evidence: Evidence) -> dict[str, str]:
    """The name that the runs give to each of the paper's models that they have."""
    names = {}
    for title, run in product(ALIAS_OF, evidence.runs):
        with suppress(NotRun):
            names[title], _ = _model_for(evidence, run, title)
    return names


def why_not_run(values: pd.DataFrame) -> str:
    """Give each reason once, with the absent models in one list and the absent studies in one."""
    notes = values.note[values.value.isna()].str.removeprefix(f"{NOT_RUN}: ")
    reasons = notes.drop_duplicates()
    models, studies = reasons.str.endswith(NOT_IN_RUN), reasons.str.startswith(NO_RESULT)
    told = list(reasons[~(models | studies)])
    if models.any():
        told.append(f"the run lacks the models {', '.join(reasons[models].str.split().str[0])}")
    if studies.any():
        told.append(f"results are missing for {', '.join(reasons[studies].str.split().str[-1])}")
    return f"{len(notes)} of {len(values)} values were not run: {'; '.join(told)}." if told else ""


def _measured(evidence: Evidence, row: Any) -> dict[str, Any]:
    try:
        found, differences = (_toy if row.study == "toy" else _from_run)(evidence, row)
    except NotRun as reason:
        return {"note": f"{NOT_RUN}: {reason}"}
    if found.empty or not found.n.iloc[0]:
        return {"note": f"{NOT_RUN}: {NO_RESULT} {row.study}"}
    if row.study == "universal" and row.model.startswith("Mixer"):
        differences.append(SCORING_SLIP)
    values = METRICS[row.metric][1] * found[["value", "low", "high"]].iloc[0]
    return {**values, "n": found.n.iloc[0], "note": "; ".join(dict.fromkeys(differences))}


def _toy(evidence: Evidence, row: Any) -> tuple[pd.DataFrame, list[str]]:
    if evidence.toy is None:
        raise NotRun("the toy experiment is not in this folder, or is unfinished")
    keys = {"model": row.model, "condition": row.condition, "metric": METRICS[row.metric][0]}
    ours = "the toy networks and stripes are Brittle's, since the paper doesn't give its own"
    changed = _other_settings(evidence, "toy", evidence.toy.settings)
    return _where(evidence.toy.values, keys), [ours, *changed]


def _from_run(evidence: Evidence, row: Any) -> tuple[pd.DataFrame, list[str]]:
    on_imagenet = row.condition in ("imagenet", "clean")
    run, lack = evidence.main, "nothing ran on the NeurIPS images"
    if on_imagenet:
        run, lack = evidence.imagenet, "nothing ran on ImageNet (--imagenet)"
    elif row.condition == "imagenet-c":
        run, lack = evidence.imagenet_c, "nothing ran on ImageNet-C (--imagenet-c)"
    if run is None:
        raise NotRun(lack)

    study, differences = "clean" if on_imagenet else row.study, []
    keys = {"study": study, "metric": METRICS[row.metric][0], "source": ""}
    for column in ("model", "source"):
        if title := getattr(row, column):
            keys[column], exact = _model_for(evidence, run, title)
            if not exact:
                origin = run.manifest.models[keys[column]].origin
                differences.append(f"{origin} stands in for {title}, and is not the paper's model")
    if run is evidence.imagenet_c and keys["metric"] == "accuracy":
        keys |= {"metric": "mean_accuracy", "condition": ""}
    causes = _where(run.summary, {"study": study, "model": keys["model"], "metric": WITHHELD})
    if (causes := causes[causes.source.isin(["", keys["source"]])]).size:
        raise NotRun(
            f"{keys['model']}'s figure is withheld by the check {causes.condition.iloc[0]}"
        )
    found = _where(run.summary, keys)
    if row.condition.startswith("eps="):
        (radius,) = parse_radii(row.condition.removeprefix("eps="), "linf")
        found = found[np.isclose(found.eps, radius) & (found.norm == "linf")]
    elif study == "bandits":
        found = found[found.eps == 5]
    elif keys["metric"] == "mce":
        found = found[found.condition.str.match(r"alexnet( \(|$)")]
    for entry in run.manifest.measurements.values():
        if entry.study == study and entry.norm in set(found.norm):
            differences += _other_settings(evidence, study, entry.settings)
            missed = _where(run.summary, keys | {"metric": "not_found"}).value.sum()
            if keys["metric"] == "mean_distance" and missed:
                differences.append(f"{study}'s mean leaves out searches that found no example")
            if study == "universal" and entry.fitted_on != 1000:
                differences.append(f"the perturbations saw {entry.fitted_on} images, not 1000")
    return found, [*differences, *_other_images(run, run is evidence.main)]


def _where(table: pd.DataFrame, keys: dict[str, str]) -> pd.DataFrame:
    return table[np.all([table[column] == value for column, value in keys.items()], axis=0)]


def _model_for(evidence: Evidence, run: Analysis, title: str) -> tuple[str, bool]:
    """The run's name for one of the paper's models, and whether it really is that model."""
    alias = ALIAS_OF[title]
    for name, model in run.manifest.models.items():
        if model.origin == ALIASES[alias].source and model.normalised_by != "its options":
            return name, True
    if alias in run.manifest.models:
        return alias, False
    why = "couldn't be loaded" if alias in evidence.record.unavailable else NOT_IN_RUN
    raise NotRun(f"{alias} {why}")


def _other_settings(evidence: Evidence, study: str, settings: dict[str, Any]) -> Iterator[str]:
    for key, value in evidence.record.protocol.get(study, {}).items():
        if settings.get(key, value) != value:
            yield f"{study}.{key} is {settings[key]}, not {value}"


def _other_images(run: Analysis, main: bool) -> Iterator[str]:
    data = run.manifest.data
    if main and data.kind != "NeurIPS-2017":
        yield f"the images are from {data.name}, not NeurIPS-2017"
    if data.available != (whole := 1000 if main else 50_000):
        yield f"{data.name} has {data.available} images, not {whole}"
    if data.shape != (3, 224, 224):
        yield f"the images are {data.shape[1]} × {data.shape[2]}, not 224 × 224"
    if run.has_clean and data.crop != (crop := 1 if main else 0.875):
        yield f"the crop is {data.crop:g}, not {crop:g}"
    if not run.has_clean:
        ran = {cell for g in run.grids if g.description.study == "corruptions" for cell in g.cells}
        if (standard := sum(family(cell) in STANDARD for cell in ran)) < 75:
            yield f"{standard} of ImageNet-C's 75 conditions ran"
