"""The paper's Table 4: examples made on each model, shown to every model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brittle.attacks.ifgsm import IFGSM
from brittle.core.records import TransferPerturbation
from brittle.core.tensors import choose
from brittle.data.source import Item
from brittle.engine.all_steps import last_iterate
from brittle.engine.model_runner import ModelRunner
from brittle.engine.perturbed import Perturbed
from brittle.engine.targets import aimed_away
from brittle.engine.task import Cost, Phase, Sample, Task
from brittle.store.perturbations import extend_transfer, load_transfer
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import CrossModel, Measurement, Progress
from brittle.studies.targets import refuse_targets_of_one_model

LEVELS = 32767  # a stored perturbation is exact to this share of its radius
READING = (
    "A row is the model that the examples were made on, and a column the model that met them. The "
    "diagonal is a white-box attack; a low column elsewhere is a model that resists transfer."
)


class TransferStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("transfer", IFGSM)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        attack, about, tuned = self.configure(config)
        refuse_targets_of_one_model(about)
        about.kind, about.method = "transfer", f"{self.summary} {READING}"
        about.settings["export"] = "none"
        measurement = Transfer(
            about=about,
            run=partial(_generate, attack, tuned),
            apply=_apply,
            passes=attack.passes() * len(about.radii),
            needs=attack.access,
            follows_eps=True,
            half_precision_epsilons=about.radii if tuned else (),
        )
        return [measurement]


class Transfer(CrossModel):
    """The perturbations are kept in the run folder, for models that join later."""

    def tasks(self, context: RunContext) -> Iterator[Task]:
        for source in context.able(self.needs):
            evaluations = self.evaluations(context, source, held=8 * len(self.about.radii))
            wanted = {item for task in evaluations for item in task.items}
            by_count: dict[int, list[Item]] = {}  # of the radii that are already stored
            for item in (item for item in context.items if item in wanted):
                stored = load_transfer(context.store, source, item.id)
                by_count.setdefault(len(stored.levels) if stored else 0, []).append(item)
            for count, items in by_count.items():
                for part in context.split(items) if (new := self.about.epsilons[count:]) else ():
                    cost = Cost(f"Making transfer examples on {source}", len(part), self.passes)
                    yield self.task(source, part, cost=cost, epsilons=new)
            yield from evaluations

    def load(self, context: RunContext, task: Task) -> Task:
        if task.phase is Phase.TRANSFER:
            stored = {i.id: load_transfer(context.store, task.source, i.id) for i in task.items}
            task = replace(task, inputs=stored)
        return super().load(context, task)

    def save(self, context: RunContext, task: Task, outputs: Iterable[Any]) -> Progress:
        if task.phase is Phase.TRANSFER:
            yield from super().save(context, task, outputs)
            return
        for by_image in outputs:
            for image, perturbation in by_image.items():
                extend_transfer(context.store, task.model, image, perturbation)
            yield len(by_image)

    def total_passes(self, images: int, models: int) -> float:
        return images * (self.passes + len(self.about.radii) * models)


def _generate(
    attack: IFGSM, tuned: bool, runner: ModelRunner, task: Task
) -> Iterator[dict[str, TransferPerturbation]]:
    """Attack the source model, and yield each batch's perturbations by image."""
    for samples, clean in task.batches(runner):
        unlabelled, parts = torch.tensor([sample.label is None for sample in samples]), []
        for eps in task.epsilons:
            model = runner.search_model(task.search_precision, attack, eps, tuned)
            pixels, tracker = last_iterate(runner, model, attack, task.batch(samples, clean, eps))
            if task.about.target:  # a step towards its own class would help the image
                pixels = choose(aimed_away(samples, clean.device), pixels, clean)
            levels = (LEVELS * ((pixels - clean) / (eps or 1)).clamp(-1, 1)).round()
            parts.append((levels.short(), tracker.failed | unlabelled, tracker.zero_gradient))
        arrays = [torch.stack(part, 1).cpu().numpy() for part in zip(*parts, strict=True)]
        yield {
            sample.item.id: TransferPerturbation(*(array[row] for array in arrays))
            for row, sample in enumerate(samples)
        }


def _apply(task: Task, samples: Sequence[Sample], clean: Tensor) -> Iterator[Perturbed]:
    stored = [task.inputs[sample.item.id] for sample in samples]
    for eps in task.epsilons:
        index = task.about.epsilons.index(eps)
        levels = torch.from_numpy(np.stack([s.levels[index] for s in stored])).to(clean)
        failed = torch.tensor([bool(s.failed[index]) for s in stored], device=clean.device)
        pixels = choose(~failed, (clean + levels / LEVELS * eps).clamp(0, 1), torch.nan)
        flat = [task.source == task.model and bool(s.zero_gradient[index]) for s in stored]
        yield Perturbed(pixels, eps=eps, zero_gradient=flat)
