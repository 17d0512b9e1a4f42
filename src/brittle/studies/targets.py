"""Matches --target to each model's outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from brittle.attacks.targets import BY_LOGITS, RANDOM, random_target, targets_by_logits
from brittle.core.access import Access
from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.records import Description
from brittle.core.seeding import keyed_seed
from brittle.studies.context import ModelInfo, RunContext
from brittle.studies.task import LoadedModel, Run, Sample, Task


class Aim(NamedTuple):
    """The class that one model is aimed at on one image."""

    output: int
    name: str
    label: str | None  # the data's, if it is known to have this class


def check_target(description: Description, context: RunContext) -> None:
    """Refuse a target unless it is the same class for every model, the folder's included."""
    target, models = description.target, context.models
    if target in BY_LOGITS:
        if unable := [name for name in models if name not in context.able(Access.SCORES)]:
            raise BrittleError(
                f"--target {target} needs scores, but {unable[0]} gives only its answer."
            )
        return
    stored, manifest = context.stored.get(description.key), context.store.manifest()
    earlier = {m: manifest.models[m] for m in stored.images} if stored and manifest else {}
    earlier = {m: e for m, e in earlier.items() if not (m in models and models[m].starts_afresh)}
    entries = [*earlier.values(), *(model.entry for model in models.values())]
    if target == RANDOM and len({entry.outputs for entry in entries}) > 1:
        raise BrittleError(
            "The models have different numbers of classes, so they can't share random targets. "
            "Add --restrict-classes, or name a class."
        )
    (first, ours), *others = [(name, _aims(target, name, context)) for name in models]
    # With no labels, a random target avoids each model's own answer, so only its draw is shared.
    if target != RANDOM or context.reader.source.labelled:
        others += [(name, _stored_aims(description, name, context)) for name in earlier]
    for second, theirs in others:
        for image in (image for image in ours if image in theirs):
            if not _is_one_class(ours[image], theirs[image]):
                raise BrittleError(
                    f"On the image {image}, --target {target} is the class {ours[image].name!r} "
                    f"for {first}, but {theirs[image].name!r} for {second}. Name a class of the "
                    "data, or use a new folder with --restrict-classes."
                )


def _aims(target: str, model: str, context: RunContext) -> dict[str, Aim]:
    labels = context.models[model].labels
    samples = [Sample(item, labels.outputs.get(item.label)) for item in context.items]
    of_data = {output: str(label) for label, output in labels.outputs.items()}
    return {
        sample.item.id: Aim(output, labels.class_names[output], of_data.get(output))
        for sample, output in zip(samples, _targets(target, model, samples, context), strict=True)
    }


def _stored_aims(description: Description, model: str, context: RunContext) -> dict[str, Aim]:
    labels = {item.id: item.label for item in context.items if item.label is not None}
    clean = context.records(model, "clean", context.items, ["image", "label"])
    of_data = {row["label"]: str(labels[row["image"]]) for row in clean if row["image"] in labels}
    names = dict(enumerate(context.store.class_names().get(model, [])))
    rows = context.records(model, description.key, context.items, ["image", "target"])
    targets = {row["image"]: row["target"] for row in rows}
    return {i: Aim(t, names.get(t, str(t)), of_data.get(t)) for i, t in targets.items()}


def _is_one_class(first: Aim, second: Aim) -> bool:
    if first.label and second.label:
        return first.label == second.label
    # Two libraries may spell one class differently.
    return first.name.casefold() == second.name.casefold() or first.output == second.output


def refuse_targets_of_one_model(description: Description) -> None:
    if description.target in BY_LOGITS:
        raise BrittleError(
            f"Each model has its own {description.target} class, so {description.study} can't "
            f"aim at it. Give --target {RANDOM}, or a class."
        )


def aimed(task: Task, target: str, context: RunContext) -> Task:
    if target in BY_LOGITS:
        return replace(task, run=partial(_aimed_by_logits, task.run, target))
    targets = _targets(target, task.model, task.samples, context)
    samples = [replace(s, target=output) for s, output in zip(task.samples, targets, strict=True)]
    return replace(task, samples=samples)


def _targets(target: str, model: str, samples: Sequence[Sample], context: RunContext) -> list[int]:
    if target != RANDOM:
        return [_output_named(target, model, context.models[model])] * len(samples)
    labels = context.models[model].labels
    # In the order of their names, since models may have the classes at other outputs.
    of_data = [labels.outputs[label] for label in sorted(labels.outputs, key=str)]
    by_name = sorted(range(len(labels.class_names)), key=labels.class_names.__getitem__)
    outputs = list(dict.fromkeys([*of_data, *by_name]))
    return [random_target(s.item.id, s.label, outputs, context.settings.seed) for s in samples]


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


def _output_named(target: str, model: str, info: ModelInfo) -> int:
    """Find a class by the data's label for it, by the model's name, or by its output's number."""
    labels = info.labels
    of_data = {str(label).casefold(): output for label, output in labels.outputs.items()}
    wanted = target.strip().casefold()
    if wanted in of_data:
        return of_data[wanted]
    names = [name.casefold() for name in labels.class_names]
    found = [i for i, name in enumerate(names) if wanted in (name, *name.split(", "))]
    if not found:
        found = [i for i, own in enumerate(info.kept or range(len(names))) if wanted == str(own)]
    if len(found) > 1:
        raise BrittleError(
            f"{model} has {len(found)} classes called {target!r}. Give one of {found}."
        )
    if not found:
        hint = did_you_mean(wanted, [RANDOM, *BY_LOGITS, *of_data, *names])
        among = " among the data's" if info.kept else ""
        raise BrittleError(
            f"{model} has no class {target!r}{among} to aim at.{hint} --target is a class, "
            f"{RANDOM}, {' or '.join(BY_LOGITS)}."
        )
    return found[0]
