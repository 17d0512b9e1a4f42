"""Runs an attack on a task's images, and makes their records at every radius."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from brittle.attacks.base import Attack, MinimizationAttack, SingleStepAttack, Unchanged
from brittle.attacks.search import Known, Plan, Problem, Result, Results, Search
from brittle.core.records import FRAGILE, ImageResult, Record
from brittle.engine.rows import Image
from brittle.engine.run import run
from brittle.studies.outcomes import add_files, needs_attack, to_record, unattacked
from brittle.studies.starts import packed, start_file
from brittle.studies.task import LoadedModel, Sample, Task


class Protocol(NamedTuple):
    """The savings that a measurement may make."""

    skip_errors: bool  # an image that is wrong when clean is not attacked
    tuned: bool  # searches may run on a faster copy of the model
    stop_early: bool  # a search ends at its first example, which serves every larger radius


DEFAULT, PAPER = Protocol(True, True, True), Protocol(False, False, False)
Recorder = Callable[[Sample, Image, Results], ImageResult]


def run_attack(
    attack: Attack, protocol: Protocol, model: LoadedModel, task: Task
) -> Iterator[list[ImageResult]]:
    """Attack each image at the radii that it lacks. `task.inputs` has any records that exist."""
    is_random, radii = model.draws is not None, task.description.radii
    carries = protocol.stop_early and not (is_random or isinstance(attack, SingleStepAttack))
    done = set(radii) - set(task.epsilons)
    problem = model.problem(task.description.study, radii, protocol.stop_early)
    problem = problem._replace(known=Known(done=done))
    stored: Mapping[str, Mapping[float, Record]] = (task.inputs if carries else None) or {}
    is_minimal = isinstance(attack, MinimizationAttack)

    def plan(sample: Sample, _: Image) -> Plan[Results]:
        # On a random model, even a clean error has an accuracy to lose.
        is_attacked = needs_attack(sample, is_minimal or (protocol.skip_errors and not is_random))
        if is_random and isinstance(attack, SingleStepAttack):  # which costs so little
            is_attacked = sample.clean_prediction is not None and sample.target != sample.label
        if not is_attacked:
            return _as_it_is(Unchanged.judging(attack.criterion), problem)
        if sample.item.id not in stored:
            return attack.plan(problem)
        records = stored[sample.item.id].items()
        broken_at = min((eps for eps, record in records if _lasts(record)), default=math.inf)
        return attack.plan(problem._replace(known=Known(broken_at, done)))

    def record(sample: Sample, image: Image, results: Results) -> ImageResult:
        if carries and not is_minimal:
            return _with_carried(task, sample, image, results, stored.get(sample.item.id, {}))
        made = ImageResult()
        for eps in [math.inf] if is_minimal else task.epsilons:
            found = results.get(eps) or unattacked(sample, is_minimal)
            made.records.append(
                add_files(made, task, to_record(task, sample, eps, found), found, image)
            )
        return made

    return run_plans(model, task, protocol.tuned, plan, record)


def run_plans(
    model: LoadedModel,
    task: Task,
    tuned: bool,
    plan: Callable[[Sample, Image], Plan[Results]],
    record: Recorder,
) -> Iterator[list[ImageResult]]:
    """Run each sample's plan and record its results. Only the most fragile keep their pixels."""
    samples = {sample.item.id: sample for sample in task.samples}
    fragile: list[tuple[float, int, str]] = []
    images = map(task.image, task.samples)
    plans = ((image, plan(samples[image.id], image)) for image in images)
    for finished in run(model, plans, task.options(model, tuned)):
        recorded = [record(samples[image.id], image, results) for image, results in finished]
        for each in recorded:
            if each.example:
                fragile = sorted([*fragile, each.example.rank])[:FRAGILE]
                each.example = each.example if each.example.rank in fragile else None
        yield recorded


def _as_it_is(unchanged: Unchanged, problem: Problem) -> Plan[Results]:
    """The plan for an image that needs no attack. Only a random model is asked about it again."""
    radii = problem.open_radii() if problem.random_model else []
    results: list[Result] = yield [Search(unchanged, eps, stop_early=False) for eps in radii]
    return dict(zip(radii, results, strict=True))


def _with_carried(
    task: Task, sample: Sample, image: Image, results: Results, stored: Mapping[float, Record]
) -> ImageResult:
    """Make the records of a sweep, in which an example serves every larger radius."""
    made, broken = ImageResult(), None
    for eps in task.description.radii:
        if broken and _lasts(broken):
            record = replace(broken, eps=eps, queries=0, probes=0, zero_gradient=False)
        elif found := results.get(eps):
            record = add_files(made, task, to_record(task, sample, eps, found), found, image)
        else:
            record = stored.get(eps) or to_record(task, sample, eps, unattacked(sample))
        if broken and not record.succeeded:
            record = replace(broken, eps=eps, queries=record.queries)
        broken = record if record.succeeded else None
        made.records.append(record)
    ends = [r.pixels for r in results.values() if r.pixels is not None and not r.fooled]
    if task.keep_starts and ends:
        file = start_file(task.description.norm, task.model, image.id)
        made.files[file] = packed(ends[-1].cpu() - image.pixels)
    return made


def _lasts(record: Record) -> bool:
    """Whether it has an example, and one that still succeeds in the form that it is exported in."""
    return record.succeeded and record.png_fooled is not False
