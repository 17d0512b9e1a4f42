"""Chooses how to search on a model, by trying the faster ways against fp32 on the run's images."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

import torch

from brittle.attacks.basic_pgd import BasicPGD
from brittle.attacks.search import Plan, Result, Search
from brittle.core.records import Precision, SearchPrecision
from brittle.engine.gradients import differentiate
from brittle.engine.half_precision import HALVES
from brittle.engine.judge import answers
from brittle.engine.model import Copy
from brittle.engine.run import run
from brittle.studies.task import LoadedModel, Task
from brittle.threats.criteria import MISCLASSIFICATION

KEPT_STRENGTH = 0.98  # of the margin that fp32 takes away; rounding alone moves it by a hundredth
TENSOR_CORES = {"fp16": (7, 0), "bf16": (8, 0)}  # the least CUDA capability
CPU_INSTRUCTIONS = {"fp16": ("amx_fp16",), "bf16": ("amx_bf16", "avx512_bf16", "bf16")}
LARGE_MODEL = 10**6  # parameters; a smaller one's time isn't in its products
COMPILE_FROM = 600  # seconds of work; compiling takes a few minutes

Radii = Mapping[BasicPGD, Sequence[float]]  # for a short attack in each norm


@dataclass(frozen=True)
class Trial:
    radii: Radii
    passes: float  # in the work that could use a compiled copy
    precision: Precision | None  # pinned by the user, or None to choose
    compiled: bool | None  # likewise


def run_trial(trial: Trial, loaded: LoadedModel, task: Task) -> Iterator[SearchPrecision]:
    chosen = SearchPrecision()
    if trial.precision is None:
        chosen = _fastest_that_is_as_strong(trial, loaded, task)
    elif trial.precision != "fp32" and loaded.network(Copy(True, trial.precision)) is not None:
        everywhere = {attack.norm: 0.0 for attack in trial.radii}
        chosen = SearchPrecision(precision=trial.precision, least_radius=everywhere)
    backward_only = bool(chosen.least_radius_backward and not chosen.least_radius)
    copy = Copy(True, chosen.precision, backward_only=backward_only)
    if (wanted := trial.compiled) is None:
        wanted = trial.passes * _seconds_a_pass(loaded, copy) > COMPILE_FROM
    chosen.compiled = wanted and loaded.network(copy._replace(compiled=True)) is not None
    yield chosen


def _fastest_that_is_as_strong(trial: Trial, loaded: LoadedModel, task: Task) -> SearchPrecision:
    """Choose fp16 or bf16, whichever is accurate at more radii, and then try its backward pass."""
    strength = cache(partial(_margin_taken, loaded, task))

    def served(copy: Copy, radii: Radii) -> list[tuple[str, float]]:
        found = []
        for attack, its in radii.items() if loaded.network(copy) is not None else ():
            for radius in sorted(its, reverse=True):  # rounding swallows the small ones first
                needed = KEPT_STRENGTH * strength(Copy(tuned=True), attack, radius)
                if not strength(copy, attack, radius) >= needed > 0:
                    break
                found.append((attack.norm, radius))
        return found

    whole: dict[Precision, list[tuple[str, float]]] = {}
    for precision in (each for each in HALVES if is_faster(loaded, each)):
        whole[precision] = served(Copy(True, precision), trial.radii)
        if len(whole[precision]) == sum(map(len, trial.radii.values())):
            break
    if not whole:
        return SearchPrecision()
    best = max(whole, key=lambda precision: len(whole[precision]))
    left = {
        attack: rest
        for attack, radii in trial.radii.items()
        if (rest := [radius for radius in radii if (attack.norm, radius) not in whole[best]])
    }
    backward = served(Copy(True, best, backward_only=True), left) if left else []
    return SearchPrecision(
        precision=best if whole[best] or backward else "fp32",
        least_radius=dict(whole[best]),
        least_radius_backward=dict(backward),
    )


def _margin_taken(
    loaded: LoadedModel, task: Task, copy: Copy, attack: BasicPGD, eps: float
) -> float:
    """Measure how far the attack lowers the margins, which takes fewer images than accuracy."""

    def plan() -> Plan[Result]:
        (result,) = yield [Search(attack, eps, stop_early=False)]
        return result

    tried = SearchPrecision(precision=copy.precision)
    (tried.least_radius_backward if copy.backward_only else tried.least_radius)[attack.norm] = 0
    options = task.options(loaded, tuned=True)._replace(precision=tried, in_8_bits=False)
    plans = ((task.image(sample), plan()) for sample in task.samples)
    attacked = [result for _, result in chain.from_iterable(run(loaded, plans, options))]
    if any(result.failed or result.queries > attack.steps for result in attacked):
        return torch.nan  # a search met NaN, or had to run again on the model itself
    before = [
        result.margin
        for samples, clean in task.batches(loaded)
        for result in answers(loaded, task.batch(samples, clean), clean, MISCLASSIFICATION)
    ]
    return sum(before) - sum(result.margin for result in attacked)


def is_faster(loaded: LoadedModel, precision: Precision) -> bool:
    """Go by the hardware and the model's size. A model's own timing would vary from run to run."""
    if loaded.device.type == "cuda":
        return torch.cuda.get_device_capability(loaded.device) >= TENSOR_CORES[precision]
    # An older torch doesn't say, and then stays in fp32.
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    in_hardware = any(capabilities.get(name) for name in CPU_INSTRUCTIONS[precision])
    size = sum(parameter.numel() for parameter in loaded.module.parameters())
    return loaded.device.type == "cpu" and in_hardware and size >= LARGE_MODEL


def _seconds_a_pass(loaded: LoadedModel, copy: Copy) -> float:
    """The time of one image's pass in a full batch."""
    pixels = loaded.probe[torch.arange(loaded.batch_size) % len(loaded.probe)].requires_grad_()
    for _ in range(2):  # the first one loads kernels
        started = time.perf_counter()
        with torch.enable_grad():
            differentiate(loaded.logits(pixels, copy).sum(1), pixels).sum().item()
    return (time.perf_counter() - started) / (2 * len(pixels))
