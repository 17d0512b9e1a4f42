"""How much of a device's time goes into the model, and how time and memory grow with the images."""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from harness import Work, timed, unwrapped
from PIL import Image
from torch import Tensor, nn

from brittle import compare
from brittle.core.aliases import ALIASES
from brittle.engine.pool import Pool
from brittle.models.classifier import Classifier


def now(device: str) -> float:
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def stepping(work: Work, study: str, device: str, **how: Any) -> tuple[float, int]:
    """The seconds spent in the searches' steps, without loading or compiling, and their queries."""
    spent, step = [], Pool.step

    def clocked(pool: Pool) -> Any:
        started = now(device)
        ended = step(pool)
        spent.append(now(device) - started)
        return ended

    with mock.patch.object(Pool, "step", clocked):
        results = compare(unwrapped(work[0]), work[1:], study, device=device, progress=False, **how)
    return sum(spent), results.records.queries.sum()


def gradient_rate(vit: Work, device: str) -> None:
    kind, side = (torch.float32, 1024) if device == "cpu" else (torch.float16, 8192)
    matrix, times = torch.randn(side, side, dtype=kind, device=device), []
    for _ in range(20):
        started = now(device)
        torch.mm(matrix, matrix)
        times.append(now(device) - started)
    peak = 2 * side**3 / np.median(times)
    fast = {} if device == "cpu" else {"precision": "fp16", "compile": True}
    # So small a radius that few images fall, and the batches stay full.
    seconds, steps = stepping(vit, "pgd", device, eps=1e-7, **fast)
    rate = steps * 4e9 * ALIASES["vit-b16"].billion_products / seconds  # there and back
    print(f"ViT-B/16's gradient steps: {rate / peak:.0%} of {peak / 1e12:.2f} TFLOP/s in {kind}")


def share_in_model(work: Work, device: str, queries: int) -> None:
    forward = Classifier.forward
    for study in ("boundary", "bandits"):
        inside: list[float] = []

        def clocked(model: Classifier, pixels: Tensor, inside: list[float] = inside) -> Tensor:
            started = now(device)
            logits = forward(model, pixels)
            inside.append(now(device) - started)
            return logits

        def counted_step(pool: Pool, step: Any = Pool.step, clocked: Any = clocked) -> Any:
            with mock.patch.object(Classifier, "forward", clocked):
                return step(pool)

        with mock.patch.object(Pool, "step", counted_step):
            seconds, _ = stepping(work, study, device, settings={f"{study}.queries": queries})
        print(
            f"{study}, {len(work[1])} images: {sum(inside) / seconds:.0%} of the time in the model"
        )


def with_own_answers(architecture: str, images: Tensor, device: str) -> Work:
    """Random weights, for a model whose own can't be had. Its early exits mean nothing."""
    model = timm.create_model(architecture).eval().to(device)
    model.get_classifier().reset_parameters()
    wrapped = nn.Sequential(model)  # so that Brittle, too, gives it plain pixels
    with torch.no_grad():
        labels = torch.cat([wrapped(part.to(device)).argmax(1).cpu() for part in images.split(8)])
    return wrapped.cpu(), images, labels


def _small_network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(1800, 10))


def _grow(folder: str, study: str, count: int) -> tuple[float, float]:
    model, how = _small_network(), {"size": 32, "limit": count, "progress": False, "device": "cpu"}
    _, seconds = timed(
        lambda: compare(model, f"{folder}/images", study, out=f"{folder}/{study}{count}", **how)
    )
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def growth(most: int = 50_000) -> None:
    """Image files, a small network and a full report, each run in a process of its own.

    The labels are the network's answers, so that the smaller run already fills its batches.
    """
    with tempfile.TemporaryDirectory() as folder:
        rng, network = np.random.default_rng(0), _small_network()
        for label in range(10):
            Path(folder, "images", str(label)).mkdir(parents=True)
        for index in range(most):
            levels = rng.integers(0, 255, (32, 32, 3), np.uint8)
            label = int(network(torch.tensor(levels).permute(2, 0, 1)[None] / 255).argmax())
            Image.fromarray(levels).save(Path(folder, "images", str(label), f"{index}.png"))
        for study, large in (("classwise", most), ("default", most // 5)):
            found = []
            for count in (large // 10, large):
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    found.append(process.submit(_grow, folder, study, count).result())
            (time_a, memory_a), (time_b, memory_b) = found
            print(
                f"{study}, {large // 10} to {large} images: {time_a:.0f} to {time_b:.0f} s "
                f"({time_b / time_a:.1f}×), {memory_a:.0f} to {memory_b:.0f} MB "
                f"({memory_b / memory_a - 1:+.0%})",
                flush=True,
            )
