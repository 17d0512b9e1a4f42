"""Chooses how to search on a model, by trying the faster ways against fp32 on the run's images."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from brittle.attacks.base import IterativeAttack
from brittle.attacks.losses import negative_margin
from brittle.core.records import Precision, SearchPrecision
from brittle.engine.all_steps import all_steps
from brittle.engine.fast import HALVES
from brittle.engine.model_runner import ModelRunner, probe_pixels
from brittle.engine.task import Task

KEPT_STRENGTH = 0.98  # of the margin that fp32 takes away; rounding alone moves it by a hundredth
WORTHWHILE = 1.3  # times as fast as fp32
TENSOR_CORES = {"fp16": (7, 0), "bf16": (8, 0), "tf32": (8, 0)}  # the least CUDA capability
LARGE_MODEL = 10**6  # parameters; a smaller one's time isn't in its products
COMPILE_FROM = 600  # seconds of work; compiling takes a few minutes


@dataclass(frozen=True)
class Trial:
    radii: Mapping[IterativeAttack[Any], Sequence[float]]  # a short attack for each norm
    passes: float  # in the work that could use a compiled copy
    precision: Precision | None  # pinned by the user, or None to choose
    compiled: bool | None  # likewise
    halves: bool  # whether any of the run's searches tolerates half precision


def calibrate(trial: Trial, runner: ModelRunner, task: Task) -> Iterator[SearchPrecision]:
    mode = SearchPrecision()
    if trial.precision is None:
        mode = _fastest_that_is_as_strong(trial, task, runner)
    elif trial.precision != "fp32" and runner.fast(trial.precision, False):
        mode = SearchPrecision(
            precision=trial.precision, least_radius={a.norm: 0 for a in trial.radii}
        )
    if (wanted := trial.compiled) is None:
        wanted = trial.passes * seconds_a_pass(runner, mode.precision) > COMPILE_FROM
    mode.compiled = wanted and runner.fast(mode.precision, True) is not None
    yield mode


def _fastest_that_is_as_strong(trial: Trial, task: Task, runner: ModelRunner) -> SearchPrecision:
    """Choose fp16 or bf16, whichever is accurate at more radii, and try TF32 for the rest."""
    strength = cache(partial(_margin_taken, runner, task))

    def served(model: nn.Module | None) -> list[tuple[str, float]]:
        found = []
        for attack, radii in trial.radii.items() if model is not None else ():
            for radius in sorted(radii, reverse=True):  # rounding swallows the small ones first
                needed = KEPT_STRENGTH * strength(runner.tuned.model, attack, radius)
                if not strength(model, attack, radius) >= needed > 0:
                    break
                found.append((attack.norm, radius))
        return found

    best, most = SearchPrecision(), 0
    for precision in HALVES if trial.halves else ():
        if most == sum(map(len, trial.radii.values())) or not is_faster(runner, precision):
            continue
        if len(radii := served(runner.fast(precision, False))) > most:
            best, most = SearchPrecision(precision=precision, least_radius=dict(radii)), len(radii)
    if has_tf32(runner.device):
        best.tf32_radius = dict(served(runner.in_tf32))
    return best


def _margin_taken(
    runner: ModelRunner, task: Task, model: nn.Module, attack: IterativeAttack[Any], eps: float
) -> float:
    """Measure how far the attack lowers the margins, which takes fewer images than accuracy."""
    gain = 0.0
    for samples, clean in task.batches(runner):
        batch = task.batch(samples, clean, eps)
        pixels, tracker = all_steps(model, attack, batch)
        with torch.no_grad():
            after, before = (negative_margin(runner.plain(p), batch.label) for p in (pixels, clean))
        gain += torch.nan if tracker.failed.any() else float((after - before).sum())
    return gain


def is_faster(runner: ModelRunner, precision: Precision) -> bool:
    """Go by the hardware and the model's size. A model's own timing would vary from run to run."""
    if runner.device.type == "cuda":
        return torch.cuda.get_device_capability(runner.device) >= TENSOR_CORES[precision]
    size = sum(parameter.numel() for parameter in runner.exact.parameters())
    return size >= LARGE_MODEL and _multiplies_faster(runner.device, precision)


def has_tf32(device: torch.device) -> bool:
    return (
        device.type == "cuda" and torch.cuda.get_device_capability(device) >= TENSOR_CORES["tf32"]
    )


@cache
def _multiplies_faster(device: torch.device, precision: Precision) -> bool:
    """Whether the device has this arithmetic. Emulating it is slower than fp32, often by far."""

    def seconds(kind: torch.dtype) -> float:
        side = 256 if device.type == "cpu" else 4096
        matrix = torch.ones(side, side, dtype=kind, device=device)
        return min(warm_seconds(lambda: matrix @ matrix) for _ in range(3))

    return seconds(torch.float32) > WORTHWHILE * seconds(HALVES[precision])


def seconds_a_pass(runner: ModelRunner, precision: Precision) -> float:
    """The time of one image's pass in a full batch."""
    model = runner.fast(precision, False) or runner.plain
    probe = probe_pixels(runner.shape, runner.device)[torch.arange(runner.batch_size) % 2]

    def forward_and_backward() -> Tensor:
        with torch.enable_grad():
            total = model(leaf := probe.clone().requires_grad_()).sum()
            return torch.autograd.grad(total, leaf)[0] if total.requires_grad else total

    return warm_seconds(forward_and_backward) / (2 * len(probe))


def warm_seconds(work: Callable[[], Tensor]) -> float:
    """Time a second call of `work`, since the first one loads kernels."""
    work().flatten()[0].item()
    started = time.perf_counter()
    work().flatten()[0].item()
    return time.perf_counter() - started
