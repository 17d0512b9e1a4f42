"""The paper's Table 4: examples made on each model, shown to every model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brittle.attacks.ifgsm import IFGSM
from brittle.attacks.plans import last_iterates
from brittle.attacks.search import Plan, Result, Results
from brittle.core.records import TransferPerturbation
from brittle.core.tensors import choose
from brittle.data.source import Item
from brittle.engine.rows import Image
from brittle.engine.run import run
from brittle.store.perturbations import extend_transfer, load_transfer
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import CrossModel, Measurement, Progress
from brittle.studies.perturbed import Perturbed
from brittle.studies.targets import refuse_targets_of_one_model
from brittle.studies.task import Cost, LoadedModel, Phase, Sample, Task

LEVELS = 32767  # a stored perturbation is exact to this share of its radius
READING = (
    "A row is the model that the examples were made on, and a column the model that met them. The "
    "diagonal is a white-box attack; a low column elsewhere is a model that resists transfer."
)


class TransferStudy(AttackStudy):
    grows = False

    def __init__(self) -> None:
        super().__init__("transfer", IFGSM)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        attack, description, protocol = self.configure(config)
        refuse_targets_of_one_model(description)
        description.kind, description.method = "transfer", f"{self.summary} {READING}"
        description.settings["export"] = "none"
        measurement = Transfer(
            description=description,
            run=partial(_generate, attack, protocol.tuned),
            apply=_apply,
            passes=attack.passes() * len(description.radii),
            needs=attack.access,
            follows_eps=True,
            half_precision_epsilons=description.radii if protocol.tuned else (),
        )
        return [measurement]


class Transfer(CrossModel):
    """The perturbations are kept in the run folder, for models that join later."""

    def tasks(self, context: RunContext) -> Iterator[Task]:
        for source in context.able(self.needs):
            evaluations = self.evaluations(context, source, held=8 * len(self.description.radii))
            wanted = {item for task in evaluations for item in task.items}
            by_count: dict[int, list[Item]] = {}  # of the radii that are already stored
            for item in (item for item in context.items if item in wanted):
                stored = load_transfer(context.store, source, item.id)
                by_count.setdefault(len(stored.levels) if stored else 0, []).append(item)
            for count, items in by_count.items():
                for part in (
                    context.split(items) if (new := self.description.epsilons[count:]) else ()
                ):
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
        return images * (self.passes + len(self.description.radii) * models)


def _generate(
    attack: IFGSM, tuned: bool, loaded: LoadedModel, task: Task
) -> Iterator[dict[str, TransferPerturbation]]:
    """Attack the source model, and yield the finished images' perturbations."""
    samples = {sample.item.id: sample for sample in task.samples}

    def plan(sample: Sample) -> Plan[Results]:
        helped = sample.target is not None and sample.target == sample.label  # by every step
        return last_iterates(attack, [eps for eps in task.epsilons if eps and not helped])

    def perturbation(image: Image, results: Results) -> TransferPerturbation:
        levels = torch.zeros(len(task.epsilons), *image.pixels.shape)
        for index, eps in enumerate(task.epsilons):
            if eps in results:
                levels[index] = (results[eps].state.pixels[0].cpu() - image.pixels) / eps
        ends = [results.get(eps, Result()) for eps in task.epsilons]
        return TransferPerturbation(
            (LEVELS * levels.clamp(-1, 1)).round().short().numpy(),
            failed=np.array([end.failed or samples[image.id].label is None for end in ends]),
            zero_gradient=np.array([end.zero_gradient for end in ends]),
        )

    plans = ((task.image(sample), plan(sample)) for sample in task.samples)
    for finished in run(loaded, plans, task.options(loaded, tuned)):
        yield {image.id: perturbation(image, results) for image, results in finished}


def _apply(task: Task, samples: Sequence[Sample], clean: Tensor) -> Iterator[Perturbed]:
    stored = [task.inputs[sample.item.id] for sample in samples]
    for eps in task.epsilons:
        index = task.description.epsilons.index(eps)
        levels = torch.from_numpy(np.stack([s.levels[index] for s in stored])).to(clean)
        failed = torch.tensor([bool(s.failed[index]) for s in stored], device=clean.device)
        pixels = choose(~failed, (clean + levels / LEVELS * eps).clamp(0, 1), torch.nan)
        flat = [task.source == task.model and bool(s.zero_gradient[index]) for s in stored]
        yield Perturbed(pixels, eps=eps, zero_gradient=flat)
