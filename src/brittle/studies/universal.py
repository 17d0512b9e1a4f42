"""The paper's Table 7 and Figure 6: one perturbation for each model, added to every image."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from brittle.attacks.targets import BY_LOGITS, RANDOM
from brittle.attacks.universal import Fit, Universal
from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.core.records import NOISE, UniversalPerturbation
from brittle.core.seeding import keyed_seed
from brittle.core.tensors import chunks
from brittle.engine.model import Copy, may_be_at_fault
from brittle.engine.oracle import CountingOracle
from brittle.engine.tracker import Tracker
from brittle.store import perturbations
from brittle.store.manifest import MeasurementEntry
from brittle.store.merging import refuse
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import CrossModel, Measurement, Progress
from brittle.studies.perturbed import Perturbed
from brittle.studies.task import Cost, LoadedModel, Phase, Sample, Task

CHECKPOINT_EVERY = 2  # seconds
STEPS_A_TASK = 5  # on a worker, which is sent all the pixels of its task
READING = (
    "A row is the model that the perturbation was fitted on, and a column the model that met it. "
    "Set each against the last row: random signs at the same radius."
)


class UniversalStudy(AttackStudy):
    grows = False

    def __init__(self) -> None:
        super().__init__("universal", Universal)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        attack, description, protocol = self.configure(config)
        if description.target in (RANDOM, *BY_LOGITS):
            raise BrittleError("One perturbation for all images has one target. Name its class.")
        if attack.fit_images and not attack.held_out:
            raise BrittleError("universal.fit_images needs universal.held_out=true.")
        scored = "other images than it was fitted on" if attack.held_out else "the same images"
        method, description.settings["export"] = f"{self.summary} It is scored on {scored}.", "none"
        if (
            saved := perturbations.read_saved(Path(attack.saved).expanduser())
            if attack.saved
            else ()
        ):
            content = b"".join(each.perturbation.tobytes() for each in saved)
            digest = hashlib.sha256(content).hexdigest()[:16]
            description.settings = {"saved": digest, "clip": attack.clip} | (
                {"target": attack.target} if attack.target else {}
            )
            description.radii = tuple(sorted({each.radius for each in saved}))
            method = "Saved universal perturbations are added to every image."
        clipped = "" if attack.clip else " Pixels are not clipped to their range."
        description.kind, description.method = "universal", f"{method}{clipped} {READING}"
        measurement = UniversalMeasurement(
            description=description,
            run=partial(_fit, attack, protocol.tuned),
            apply=partial(_apply, attack),
            passes=attack.passes(),
            needs=Access.LABELS if saved else attack.access,
            follows_eps=not saved,
            half_precision_epsilons=description.radii if protocol.tuned and not saved else (),
            attack=attack,
            saved=saved,
        )
        return [measurement]


@dataclass(kw_only=True)
class UniversalMeasurement(CrossModel):
    attack: Universal
    saved: Sequence[UniversalPerturbation]  # evaluated in place of fitted ones
    fitted_on: int = 0  # how many of the run's first images the fit sees; set by `validate`

    def validate(self, context: RunContext) -> None:
        shape = context.reader.space.shape
        for saved in self.saved:
            if saved.perturbation.shape != shape:
                raise BrittleError(
                    f"The perturbation {saved.source} has shape {saved.perturbation.shape}, but "
                    f"this run's images have {shape}. Give the --size that it was fitted at."
                )
        self.fitted_on = 0 if self.saved else self._fitting_images(context)

    def entry(self, context: RunContext) -> MeasurementEntry:
        entry = super().entry(context)
        entry.fitted_on = self.fitted_on
        digests = {context.reader.digests[item.id][:16] for item in context.items}
        if seen := len(digests & frozenset().union(*(saved.seen for saved in self.saved))):
            entry.notes.append(
                f"The saved perturbations were fitted on {seen} of these images, so they do better "
                "here than they would on new ones."
            )
        stored, fitted = context.stored.get(self.description.key), self.fitted_on
        if stored and stored.fitted_on != fitted:
            entry.notes.append(
                f"The run grew, so the universal perturbations were fitted again, on {fitted} "
                f"images in place of {stored.fitted_on}. universal.fit_images keeps one fit."
            )
        elif 0 < fitted < len(context.items) // 2 and not self.attack.fit_images:
            entry.notes.append(
                f"The universal perturbations were fitted on only {fitted} images, when the run "
                "was smaller. A new folder would fit them on half of its images."
            )
        return entry

    def make_room(self, context: RunContext) -> None:
        stored, files = context.stored.get(self.description.key), context.store.files
        if stored and stored.fitted_on != self.fitted_on:
            # The records go first, so that a kill leaves none without its perturbation.
            records = context.store.record_files(self.description.key)
            for file in [*records, *files.list(perturbations.FOLDER)]:
                files.remove(file)

    def _fitting_images(self, context: RunContext) -> int:
        count, stored = len(context.items), context.stored.get(self.description.key)
        if not self.attack.held_out:
            may_grow = stored and stored.images.keys() <= context.settings.models.keys()
            grows = context.settings.in_blocks and may_grow  # and then it is fitted again
            if stored and (count < stored.fitted_on or (count > stored.fitted_on and not grows)):
                saw = f"whose universal perturbations saw {stored.fitted_on} images, not {count}"
                refuse(context.store.name, saw, f"give --limit {stored.fitted_on}")
            return count
        whole = max([count, *(stored.images.values() if stored else ())])
        fitted = self.attack.fit_images or max(1, whole // 2)
        if stored and whole == max(stored.images.values()):
            fitted = stored.fitted_on
        if stored and fitted != stored.fitted_on and stored.images.keys() - context.settings.models:
            difference = "whose universal perturbations must be fitted again for more images"
            refuse(context.store.name, difference, f"name all of {', '.join(stored.images)}")
        if fitted >= count:
            raise BrittleError(
                f"The universal study fits on {fitted} images and scores on the others, but there "
                f"are only {count}. Use more images."
            )
        return fitted

    def tasks(self, context: RunContext) -> Iterator[Task]:
        fitted = [] if self.saved else context.able(self.needs)
        yield from (task for source in fitted for task in self._fitting_tasks(context, source))
        skip = self.fitted_on if self.attack.held_out else 0
        for source in dict.fromkeys([*(saved.source for saved in self.saved), *fitted, NOISE]):
            yield from self.evaluations(context, source, skip)

    def _fitting_tasks(self, context: RunContext, source: str) -> Iterator[Task]:
        steps, items = self.attack.batches, context.items[: self.fitted_on]
        size = STEPS_A_TASK if context.settings.distributed else steps
        for eps in self.description.radii:
            if context.store.files.has(file := self._file(source, eps)):
                continue
            resumed = min(int(self._checkpoint(context, file).step), steps - 1)
            for first in range(resumed, steps, size):
                title = f"Fitting a universal perturbation on {source}"
                cost = Cost(title, min(size, steps - first), self.passes, "steps")
                yield self.task(source, items, cost=cost, epsilons=[eps], chain=file)

    def load(self, context: RunContext, task: Task) -> Task:
        task = super().load(context, task)
        if task.phase is Phase.TRANSFER:
            return replace(task, inputs=list(self._perturbations(context, task)))
        fit = self._checkpoint(context, task.chain)
        first, last = int(fit.step), min(int(fit.step) + task.cost.total, self.attack.batches)
        steps = list(islice(self._steps(context, task), first, last if any(task.epsilons) else 0))
        items = [sample.item for step in steps for sample in step]
        return replace(task, inputs=(fit, steps), samples=[], items=items)

    def save(self, context: RunContext, task: Task, outputs: Iterable[Any]) -> Progress:
        if task.phase is Phase.TRANSFER:
            yield from super().save(context, task, outputs)
            return
        files, checkpoint, due = context.store.files, f"{task.chain}.fitting", 0.0
        fit, _ = task.inputs
        for fit in outputs:
            if time.monotonic() >= due:
                files.write(checkpoint, save(vars(fit)))
                due = time.monotonic() + CHECKPOINT_EVERY
            yield 1
        if task.items and fit.step < self.attack.batches:
            files.write(checkpoint, save(vars(fit)))
            return
        seen = frozenset(context.reader.digests[i.id][:16] for i in context.items[: self.fitted_on])
        pixels, (eps,) = fit.perturbation[0].numpy(), task.epsilons
        fitted = UniversalPerturbation(pixels, task.model, eps, seen)
        files.write(task.chain, perturbations.encode_universal(fitted))
        files.remove(checkpoint)

    def total_passes(self, images: int, models: int) -> float:
        if self.attack.held_out and not self.saved:
            images = max(0, images - (self.attack.fit_images or images // 2))
        return len(self.description.radii) * (
            self.attack.batches * self.passes + images * (models + 1)
        )

    def _file(self, source: str, eps: float) -> str:
        radii = self.description.epsilons or self.description.radii
        return perturbations.universal_file(source, radii.index(eps))

    def _checkpoint(self, context: RunContext, file: str) -> Fit:
        """Read the saved state of an unfinished fit, or start a new one."""
        fit = context.store.read(f"{file}.fitting", lambda content: Fit(**load(content)))
        return fit or self.attack.start(context.reader.space.shape)

    def _steps(self, context: RunContext, task: Task) -> Iterator[Sequence[Sample]]:
        """Yield the images of each step of the fit, from the first step on."""
        samples = [sample for sample in task.samples if sample.clean_prediction is not None]
        if not self.attack.shuffle:  # the paper goes through its sheet
            position = {item.id: index for index, item in enumerate(context.reader.source.items)}
            samples.sort(key=lambda sample: position[sample.item.id])

        def epoch(number: int) -> Iterator[Sequence[Sample]]:
            rng = np.random.default_rng(keyed_seed(task.seed, "universal", number))
            order = rng.permutation(len(samples)) if self.attack.shuffle else range(len(samples))
            return chunks([samples[index] for index in order], self.attack.batch)

        return chain.from_iterable(map(epoch, range(self.attack.batches)))

    def _perturbations(self, context: RunContext, task: Task) -> Iterator[UniversalPerturbation]:
        """Read the task's perturbations. Saved ones and noise are written first, for the report."""
        rng, store = np.random.default_rng(keyed_seed(task.seed, NOISE)), context.store
        signs = rng.choice(np.array([-1, 1], np.float32), context.reader.space.shape)
        for eps in task.epsilons:
            file = self._file(task.source, eps)
            for given in (*self.saved, UniversalPerturbation(eps * signs, NOISE, eps)):
                if (given.source, given.radius) == (task.source, eps) and not store.files.has(file):
                    store.files.write(file, perturbations.encode_universal(given))
            if perturbation := store.read(file, perturbations.decode_universal):
                yield perturbation


def _fit(attack: Universal, tuned: bool, loaded: LoadedModel, task: Task) -> Iterator[Fit]:
    """Take the task's steps of the fit, and yield its state after each."""
    (before, steps), (eps,) = task.inputs, task.epsilons
    fastest = loaded.fastest_copy(attack, eps, task.search_precision if tuned else None)
    fit = Fit(**{key: value.to(loaded.device) for key, value in vars(before).items()})
    for step in steps:
        total = torch.zeros_like(fit.momentum)
        for samples, clean in replace(task, samples=step).batches(loaded):
            batch = task.batch(samples, clean, eps, attempt=int(fit.step))  # for fresh draws
            for copy in (fastest, Copy()):
                tracker = Tracker.blank(batch, attack)
                oracle = CountingOracle(loaded, copy, attack, batch, tracker)
                gradient = attack.gradient(oracle, clean, fit)
                faults = bool(tracker.failed.any()), bool(tracker.zero_gradient.any())
                if not may_be_at_fault(copy, *faults):
                    break
            total += gradient
        attack.step(fit, total / len(step), eps)
        yield Fit(**{key: value.cpu() for key, value in vars(fit).items()})


def _apply(
    attack: Universal, task: Task, samples: Sequence[Sample], clean: Tensor
) -> Iterator[Perturbed]:
    for each in task.inputs:
        pixels = attack.applied(clean, torch.tensor(each.perturbation).to(clean))
        flat = task.source == task.model and each.radius > 0 and not each.perturbation.any()
        yield Perturbed(pixels, "", each.radius, [flat] * len(samples), any_range=not attack.clip)
