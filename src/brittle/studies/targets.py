"""Matches --target to each model's outputs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from brittle.attacks.targets import BY_LOGITS, RANDOM, random_target, targets_by_logits
from brittle.core.access import Access
from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.records import Description
from brittle.core.seeding import keyed_seed
from brittle.data.labels import LabelMap
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel, Run, Task


def check_target(target: str, context: RunContext) -> None:
    models = context.models
    if target == RANDOM and len({model.entry.outputs for model in models.values()}) > 1:
        raise BrittleError(
            "The models have different numbers of classes, so they can't share random targets. "
            "Add --restrict-classes, or name a class."
        )
    for name, model in models.items():
        if target in BY_LOGITS and name not in context.able(Access.SCORES):
            raise BrittleError(f"--target {target} needs scores, but {name} gives only its answer.")
        if target not in (RANDOM, *BY_LOGITS):
            _output_named(target, name, model.labels)


def refuse_targets_of_one_model(description: Description) -> None:
    if description.target in BY_LOGITS:
        raise BrittleError(
            f"Each model has its own {description.target} class, so {description.study} can't "
            f"aim at it. Give --target {RANDOM}, or a class."
        )


def aimed(task: Task, target: str, context: RunContext) -> Task:
    if target in BY_LOGITS:
        return replace(task, run=partial(_aimed_by_logits, task.run, target))
    labels = context.models[task.model].labels
    if target == RANDOM:
        # In the order of their names, since models may have the classes at other outputs.
        of_data = [labels.outputs[label] for label in sorted(labels.outputs, key=str)]
        by_name = sorted(range(len(labels.class_names)), key=labels.class_names.__getitem__)
        outputs = list(dict.fromkeys([*of_data, *by_name]))
        targets = [random_target(s.item.id, s.label, outputs, task.seed) for s in task.samples]
    else:
        targets = [_output_named(target, task.model, labels)] * len(task.samples)
    samples = [replace(s, target=output) for s, output in zip(task.samples, targets, strict=True)]
    return replace(task, samples=samples)


def _aimed_by_logits(run: Run, rule: str, model: LoadedModel, task: Task) -> Iterator[Any]:
    """Take each image's target from the model's clean logits, and then run the task."""
    aimed = []
    for samples, clean in task.batches(model):
        batch = task.batch(samples, clean)
        if draws := model.draws:
            seeds = [keyed_seed(seed, "target") for seed in batch.image_seed.tolist()]
            logits = draws.logits(model.judge, clean, seeds, draws.judged).mean(1)
        else:
            logits = model.judge(clean)
        targets = targets_by_logits(logits, batch.label, rule)
        aimed += [replace(s, target=target) for s, target in zip(samples, targets, strict=True)]
    yield from run(model, replace(task, samples=aimed))


def _output_named(target: str, model: str, labels: LabelMap) -> int:
    """Find a class by the data's label for it, by the model's name, or by its output's number."""
    of_data = {str(label).casefold(): output for label, output in labels.outputs.items()}
    wanted = target.strip().casefold()
    if wanted in of_data:
        return of_data[wanted]
    names = [name.casefold() for name in labels.class_names]
    found = [i for i, name in enumerate(names) if wanted in (name, *name.split(", "))]
    if not found and wanted.isdecimal() and int(wanted) < len(names):
        found = [int(wanted)]
    if len(found) > 1:
        raise BrittleError(
            f"{model} has {len(found)} classes called {target!r}. Give one of {found}."
        )
    if not found:
        hint = did_you_mean(wanted, [RANDOM, *BY_LOGITS, *of_data, *names])
        raise BrittleError(
            f"{model} has no class {target!r} to aim at.{hint} --target is a class, {RANDOM}, "
            f"{' or '.join(BY_LOGITS)}."
        )
    return found[0]
