"""Evaluates images that were changed without this model: distorted, or attacked on another."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brittle.attacks.search import Result
from brittle.core.records import ImageResult, Record, Status
from brittle.core.seeding import keyed_seed
from brittle.data.source import Item
from brittle.engine.judge import judge
from brittle.engine.rows import join
from brittle.studies.outcomes import to_record
from brittle.studies.task import LoadedModel, Sample, Task
from brittle.threats import BALLS


class Perturbed(NamedTuple):
    pixels: Tensor  # NaN in a row whose attack met a NaN
    condition: str = ""
    eps: float = math.inf
    zero_gradient: Sequence[bool] = ()
    any_range: bool = False


Perturb = Callable[[Task, Sequence[Sample], Tensor], Iterator[Perturbed]]  # given clean pixels
Distortion = Callable[[Sequence[Item], Tensor, Tensor], Tensor]  # given pixels and seeds


def evaluate(perturb: Perturb, loaded: LoadedModel, task: Task) -> Iterator[list[ImageResult]]:
    """Make a record of each version of each image that `perturb` yields."""
    for samples, clean in task.batches(loaded):
        results, versions = [ImageResult() for _ in samples], perturb(task, samples, clean)
        # A few images fill a batch with several of their versions.
        while together := list(islice(versions, max(1, loaded.batch_size // len(samples)))):
            evaluations = iter(_judged(loaded, task, samples, clean, together))
            for version, (row, sample) in product(together, enumerate(samples)):
                results[row].records.append(_record(task, sample, version, row, next(evaluations)))
            yield []
        yield results


def _judged(
    loaded: LoadedModel,
    task: Task,
    samples: Sequence[Sample],
    clean: Tensor,
    versions: Sequence[Perturbed],
) -> list[Result]:
    threat = BALLS[
        task.description.norm or "linf"
    ]  # a distortion has no radius, so any norm serves
    at = {eps: task.batch(samples, clean, eps) for eps in {version.eps for version in versions}}
    batch = join([at[version.eps] for version in versions])
    pixels = torch.cat([version.pixels for version in versions])
    any_range = all(version.any_range for version in versions)
    return judge(loaded, batch, pixels, threat, samples[0].criterion, any_range)


def _record(task: Task, sample: Sample, version: Perturbed, row: int, result: Result) -> Record:
    result = Result(Status.NUMERICAL_FAILURE) if sample.label is None else result
    record = to_record(task, sample, version.eps, result)
    flat = any(version.zero_gradient[row : row + 1])
    unattacked: dict[str, Any] = {} if task.source else {"distance": None, "attack": ""}
    return replace(record, condition=version.condition, zero_gradient=flat, **unattacked)


def distort(
    conditions: Mapping[str, Distortion], task: Task, samples: Sequence[Sample], clean: Tensor
) -> Iterator[Perturbed]:
    """Yield the images under each condition, with a seed for each image and condition."""
    items = [sample.item for sample in samples]
    for name, distortion in conditions.items():
        seeds = condition_seeds(task.seed, task.description.key, name, items)
        yield Perturbed(distortion(items, clean, seeds.to(clean.device)), name)


def condition_seeds(seed: int, key: str, condition: str, items: Sequence[Item]) -> Tensor:
    return torch.tensor([keyed_seed(seed, key, condition, item.id) for item in items])
