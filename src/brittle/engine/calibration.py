"""Chooses how to search on a model, by trying the faster ways against fp32 on the run's images."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from brittle.attacks.base import IterativeAttack
from brittle.attacks.losses import lead
from brittle.engine.bench import Bench, make_task
from brittle.engine.crafting import every_step
from brittle.engine.fast import HALVES
from brittle.engine.rows import chunks
from brittle.plan import Unit
from brittle.records import Mode, Precision

KEPT_STRENGTH = 0.98  # of the margin that fp32 takes away; rounding alone moves it by a hundredth
WORTHWHILE = 1.3  # times as fast as fp32


@dataclass(frozen=True)
class Trial:
    radii: Mapping[IterativeAttack[Any], Sequence[float]]  # a short attack for each norm
    precision: Precision | None  # pinned by the user, or None to choose
    compiled: bool


def calibrate(trial: Trial, unit: Unit, bench: Bench) -> Iterator[Mode]:
    mode = Mode()
    if trial.precision is None:
        mode = _fastest_that_is_as_strong(trial, unit, bench)
    elif trial.precision != "fp32" and bench.fast(trial.precision, False):
        mode = Mode(precision=trial.precision, least_radius={a.norm: 0 for a in trial.radii})
    mode.compiled = trial.compiled and bench.fast(mode.precision, True) is not None
    yield mode


def _fastest_that_is_as_strong(trial: Trial, unit: Unit, bench: Bench) -> Mode:
    precisions = [
        p for p in HALVES if has_fast_arithmetic(p, bench.device) and bench.fast(p, False)
    ]
    measured: dict[tuple[Precision, str, float], tuple[float, float]] = {}

    def measure(precision: Precision, attack: IterativeAttack[Any], radius: float) -> Any:
        if (key := (precision, attack.norm, radius)) not in measured:
            model = bench.fast(precision, False) or bench.tuned.model
            measured[key] = _strength_and_time(bench, unit, model, attack, radius)
        return measured[key]

    best, most_saved = Mode(), 0.0
    for precision in precisions:
        mode, saved = Mode(precision=precision), 0.0
        for attack, radii in trial.radii.items():
            for radius in sorted(radii, reverse=True):  # rounding swallows the small ones first
                needed, slow = measure("fp32", attack, radius)
                strength, fast = measure(precision, attack, radius)
                if not strength >= KEPT_STRENGTH * needed > 0:
                    break
                mode.least_radius[attack.norm], saved = radius, saved + slow - fast
        if saved > most_saved:
            best, most_saved = mode, saved
    return best


def _strength_and_time(
    bench: Bench, unit: Unit, model: nn.Module, attack: IterativeAttack[Any], radius: float
) -> tuple[float, float]:
    """How much margin the attack takes from the exact model. Counting flips needs many images."""
    gain = seconds = 0.0
    for cases in chunks(unit.cases, bench.batch_size):
        task = make_task(unit, cases, bench.pixels(cases), radius)
        with torch.enable_grad():  # a first pass of this shape is slow
            model(task.clean.clone().requires_grad_()).sum().backward()
        _wait_for(task.clean)
        started = time.perf_counter()
        pixels, ledger = every_step(model, attack, task)
        seconds += time.perf_counter() - started
        with torch.no_grad():
            after, before = (lead(bench.plain(p), task.label) for p in (pixels, task.clean))
        gain += torch.nan if ledger.failed.any() else float((after - before).sum())
    return gain, seconds


def has_fast_arithmetic(precision: Precision, device: torch.device) -> bool:
    """Where half precision is emulated, even trying a model in it could take hours."""

    def seconds(kind: torch.dtype) -> float:
        side = 192 if device.type == "cpu" else 4096
        matrix, times = torch.ones(side, side, dtype=kind, device=device), []
        for _ in range(3):
            started = time.perf_counter()
            _wait_for(matrix @ matrix)
            times.append(time.perf_counter() - started)
        return min(times)

    return seconds(torch.float32) > WORTHWHILE * seconds(HALVES[precision])


def _wait_for(values: Tensor) -> None:
    values.flatten()[0].item()
