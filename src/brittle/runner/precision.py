"""Plans the trial that chooses a model's precision and compiling, if its work is long enough."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from brittle.attacks.basic_pgd import BasicPGD
from brittle.core.records import SearchPrecision
from brittle.runner.precision_trial import Trial, run_trial
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, Progress
from brittle.studies.task import Cost, Phase, Task

logger = logging.getLogger(__name__)

TRIAL_IMAGES, FEWEST_IMAGES, TRIAL_STEPS = 16, 8, 6
REPAYS = 4  # the work must be this many times the trial's


@dataclass(kw_only=True)
class PrecisionTrial(Measurement):
    """The precision trial for one model. It stores its choice in run.json, and no records."""

    chosen_for: str  # the hardware, settings and radii

    def save(self, context: RunContext, task: Task, outputs: Iterable[SearchPrecision]) -> Progress:
        (chosen,) = outputs
        _adopt(context, task.model, chosen, self.chosen_for)
        yield 1


def precision_trial(
    context: RunContext,
    measurements: Sequence[Measurement],
    model: str,
    work: Sequence[tuple[Measurement, Task]],
) -> tuple[PrecisionTrial, Task] | None:
    """Plan the trial, if one is needed. `work` is what the model has left."""
    settings = context.settings
    passes = sum(
        task.cost.total * task.cost.passes * measurement.share_in_half
        for measurement, task in work
        if measurement.half_precision_epsilons
    )
    radii: dict[BasicPGD, list[float]] = {}
    for measurement in measurements:
        for eps in filter(None, measurement.half_precision_epsilons):
            attack = BasicPGD.read({"norm": measurement.description.norm, "steps": TRIAL_STEPS})
            radii[attack] = sorted({*radii.get(attack, ()), eps})
    entry = context.models[model].entry
    if settings.protocol == "paper" or entry.remedies:  # fp32 throughout
        return None
    asked = f"{context.hardware}; {settings.precision}; {settings.compile}; {list(radii.values())}"
    # A resumed run searches as it began.
    if not (passes and radii) or entry.precision_chosen_for == asked:
        return None

    # The searches in half precision together cost about as much as the one in fp32.
    each = 2 * 2 * TRIAL_STEPS * sum(map(len, radii.values()))
    images = TRIAL_IMAGES if passes >= REPAYS * each * TRIAL_IMAGES else FEWEST_IMAGES
    cost, precision = each * images, settings.precision
    if precision == "auto" and passes < REPAYS * cost:
        precision = "fp32"
    compiled = settings.compile if context.on_gpus else bool(settings.compile)
    chosen_for = asked if precision == settings.precision else ""
    if precision == "fp32" and compiled is False:  # there is nothing to try
        _adopt(context, model, SearchPrecision(), chosen_for)
        return None
    trial = Trial(radii, passes, None if precision == "auto" else precision, compiled)
    measurement = PrecisionTrial(
        description=measurements[0].description,
        run=partial(run_trial, trial),
        passes=cost if context.on_gpus and precision == "auto" else 1,
        phase=Phase.PRECISION,
        chosen_for=chosen_for,
    )
    progress = Cost(f"Choosing how to search on {model}", 1, measurement.passes, "trials")
    return measurement, measurement.task(model, context.items[:images], cost=progress)


def _adopt(context: RunContext, model: str, chosen: SearchPrecision, chosen_for: str) -> None:
    entry = context.models[model].entry
    entry.search_precision, entry.precision_chosen_for = chosen, chosen_for
    entry.precisions_used = list(dict.fromkeys([*entry.precisions_used, str(chosen)]))
    logger.info("Searching on %s in %s", model, chosen)
