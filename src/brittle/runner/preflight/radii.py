"""`--eps auto`: finds round radii that span the fall of the models' accuracy."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from brittle.attacks.quick_pgd import QuickPGD
from brittle.core.errors import BrittleError
from brittle.core.radii import NORMS, parse_radii
from brittle.core.records import Description
from brittle.engine.judge import answers
from brittle.studies.context import RunContext
from brittle.studies.searches import DEFAULT, run_attack
from brittle.studies.task import Cost, LoadedModel, Sample, Task
from brittle.threats.criteria import MISCLASSIFICATION

SAMPLE = 16  # the first images of the run's seeded order
MOST_RADII = 5


def breaking_radii(loaded: LoadedModel, context: RunContext, norm: str) -> list[float]:
    """The least round radius at which quick PGD breaks each sampled image, if it breaks it."""
    model, items = loaded.module.name, context.items[:SAMPLE]
    radii = parse_radii(NORMS[norm].round_radii, norm)
    description = Description(
        study="auto", norm=norm, kind="radius", title="", method="", radii=radii
    )
    run = partial(run_attack, QuickPGD.read({"norm": norm, "quick": True}), DEFAULT)
    unlabelled = [Sample(item, None) for item in items]
    task = Task(model, description, run, items, Cost("", 0, 0), epsilons=radii, read=context.reader)
    outputs, samples = context.models[model].labels.outputs, []
    for part, clean in replace(task, samples=unlabelled).batches(loaded):
        found = answers(loaded, task.batch(part, clean), clean, MISCLASSIFICATION)
        for sample, answer in zip(part, found, strict=True):
            label = outputs.get(sample.item.label, answer.prediction)
            samples.append(Sample(sample.item, label, answer.prediction))
    task = replace(task, samples=samples)
    results = (result for results in run(loaded, task) for result in results)
    broken = ([record.eps or 0 for record in result.records if record.attack] for result in results)
    return [min(radii) for radii in broken if radii]


def spanning_radii(by_model: Sequence[Sequence[float]], norm: str) -> list[float]:
    """From where the weakest model still holds nearly all, to where the strongest has lost it."""
    if not (found := [radii for radii in by_model if radii]):
        raise BrittleError(
            "--eps auto follows the gradient, and broke no image of any model that way. Give the "
            "radii yourself, such as --eps 4/255,8/255."
        )
    choices = parse_radii(NORMS[norm].round_radii, norm)
    low = min(np.quantile(radii, 0.1, method="nearest") for radii in found)
    high = max(np.quantile(radii, 0.9, method="nearest") for radii in found)
    first, last = max(0, choices.index(low) - 1), choices.index(high)
    return [
        choices[index]
        for index in np.unique(np.linspace(first, last, MOST_RADII).round().astype(int))
    ]
