"""Conditions that are slow to make, so that each image is made once and shown to every model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from brittle.data.source import Item
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement
from brittle.studies.perturbed import Distortion, Perturb, distort, evaluate
from brittle.studies.task import Phase, Task

Cache = dict[Item, dict[str, Tensor]]  # pixels, by image and condition


@dataclass(kw_only=True)
class Generated(Measurement):
    """Makes a round of images at a time, and shows it to every model before the next."""

    cache: Cache = field(default_factory=dict)
    in_8_bits: bool = True  # its pixels are whole levels, which take a quarter of the memory

    @property
    def held(self) -> int:
        """The bytes that the cache holds for each pixel value of an image."""
        return len(self.conditions) * (1 if self.in_8_bits else 4)

    def tasks(self, context: RunContext) -> Iterator[Task]:
        models = list(context.models)
        # Workers make their own images: that is quicker than sending them.
        if (len(models) == 1 and not self.cache) or context.settings.distributed:
            yield from super().tasks(context)
            return
        pending = {
            model: {item for items, _ in context.pending(self.description, model) for item in items}
            for model in models
        }
        wanted = (item for item in context.items if any(item in its for its in pending.values()))
        for images in context.split(wanted, self.held):
            models.reverse()  # the last model of a round is still loaded for the next
            for model in models:
                if items := [item for item in images if item in pending[model]]:
                    yield self.task(model, items, phase=Phase.SHARED)

    def load(self, context: RunContext, task: Task) -> Task:
        if task.phase is Phase.SHARED:
            if context.cache is not self.cache:  # one measurement's round is in memory at a time
                context.cache.clear()
                context.cache = self.cache
            if len(self.cache.keys() | set(task.items)) > context.capacity(self.held):
                self.cache.clear()
            perturb = cached(self.conditions, self.cache, self.in_8_bits)
            task = replace(task, run=partial(evaluate, perturb))
        return super().load(context, task)


def cached(conditions: Mapping[str, Distortion], cache: Cache, in_8_bits: bool = True) -> Perturb:
    """Like `distort`, but each image is made only if it isn't in the cache."""

    def once(name: str, items: Sequence[Item], clean: Tensor, seeds: Tensor) -> Tensor:
        if new := [row for row, item in enumerate(items) if name not in cache.setdefault(item, {})]:
            pixels = conditions[name]([items[row] for row in new], clean[new], seeds[new])
            kept = (255 * pixels).round().to("cpu", torch.uint8) if in_8_bits else pixels.cpu()
            for row, its in zip(new, kept, strict=True):
                cache[items[row]][name] = its
        pixels = torch.stack([cache[item][name] for item in items]).to(clean.device)
        return pixels / 255 if in_8_bits else pixels

    return partial(distort, {name: partial(once, name) for name in conditions})
