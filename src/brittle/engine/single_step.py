"""Runs an attack that makes a whole batch's examples at once, such as FGSM."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from brittle.attacks.base import SingleStepAttack
from brittle.core.records import ImageResult
from brittle.core.tensors import choose
from brittle.engine.judge import FAILED, judge
from brittle.engine.model_runner import ModelRunner
from brittle.engine.oracle import AttackTracker, CountingOracle, Outcome
from brittle.engine.outcomes import image_result, keep_fragile_examples, needs_attack, unattacked
from brittle.engine.targets import aimed_away
from brittle.engine.task import Task


@keep_fragile_examples
def run_single_step(
    attack: SingleStepAttack, shortcuts: bool, runner: ModelRunner, task: Task
) -> Iterator[list[ImageResult]]:
    """Judge each radius on its own. `shortcuts` skips clean errors and uses the optimised copy."""
    random = bool(runner.exact.draws)  # then even a clean error has an accuracy to lose
    attacked = [sample for sample in task.samples if random or needs_attack(sample, shortcuts)]
    yield [
        image_result(runner, task, sample, dict.fromkeys(task.epsilons, unattacked(sample)))
        for sample in task.samples
        if not (random or needs_attack(sample, shortcuts))
    ]
    for samples, clean in replace(task, samples=attacked).batches(runner):
        model = runner.search_model(
            task.search_precision, attack, 0, shortcuts and attack.accepts_tuned_copy
        )
        outcomes = _attack(attack, model, runner, replace(task, samples=samples), clean)
        results = []
        for sample, pixels, by_eps in zip(samples, clean.split(1), outcomes, strict=True):
            if model is not runner.plain and any(o.evaluation is FAILED for o in by_eps.values()):
                alone = replace(task, samples=[sample])
                (by_eps,) = _attack(attack, runner.plain, runner, alone, pixels)
            results.append(image_result(runner, task, sample, by_eps, pixels))
        yield results


def _attack(
    attack: SingleStepAttack, model: nn.Module, runner: ModelRunner, task: Task, clean: Tensor
) -> list[dict[float, Outcome]]:
    """Attack all of the task's samples as one batch."""
    batch = task.batch(task.samples, clean)
    tracker = AttackTracker.blank(batch, attack)
    oracle = CountingOracle(model, batch, tracker, attack)
    outcomes = [dict.fromkeys(task.epsilons, unattacked(sample)) for sample in task.samples]
    radii = [eps for eps in task.epsilons if eps or runner.exact.draws]
    for eps, pixels in zip(radii, attack.propose(oracle, batch, radii), strict=True):
        if task.about.target:  # a step towards its own class would help the image
            pixels = choose(aimed_away(task.samples, clean.device), pixels, clean)
        bounded = replace(batch, eps=torch.full_like(batch.eps, eps))
        evaluations = judge(runner.exact, bounded, pixels, attack.threat_model, attack.criterion)
        pairs = enumerate(zip(evaluations, tracker.failed.tolist(), strict=True))
        verdicts = {row: FAILED if failed and not e.fooled else e for row, (e, failed) in pairs}
        for by_eps, outcome in zip(outcomes, tracker.outcomes(verdicts), strict=True):
            by_eps[eps] = outcome
        tracker.queries.zero_()
    return outcomes
