"""What Brittle costs outside the model: time, a step's operations, memory and imports."""

import argparse
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from brittle import attack, compare
from brittle.models.classifier import Checkpoint, Classifier

RADII, STEPS, IMAGES, BATCH = (0.1 / 255, 0.3 / 255, 0.5 / 255, 1 / 255, 3 / 255), 20, 6000, 256


def linear_problem(count: int) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    layer, images = nn.Linear(192, 10).requires_grad_(False), 0.3 + 0.4 * torch.rand(count, 3, 8, 8)
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer)
    return model, images, model(images).argmax(1)


def plain_loop(model: nn.Module, images: Tensor, labels: Tensor) -> list[float]:
    right = torch.zeros(len(RADII))
    for clean, label in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        for index, eps in enumerate(RADII):
            pixels = clean
            for _ in range(STEPS):
                loss = functional.cross_entropy(
                    model(leaf := pixels.clone().requires_grad_()), label
                )
                moved = pixels + 2.5 * eps / STEPS * torch.autograd.grad(loss, leaf)[0].sign()
                pixels = (clean + (moved - clean).clamp(-eps, eps)).clamp(0, 1)
            right[index] += (model(pixels).argmax(1) == label).sum()
    return (right / len(images)).tolist()


def whole_run() -> None:
    model, *data = linear_problem(IMAGES)
    compare(model, [part[:20] for part in data], "pgd", progress=False)  # the imports
    started = time.process_time()
    theirs, between = plain_loop(model, *data), time.process_time()
    results = compare(model, data, "pgd", eps=RADII, progress=False)
    plain, ours = between - started, time.process_time() - between
    found = results.summary.query("study == 'pgd' and metric == 'accuracy'").value
    print(f"  {ours:.2f} s of CPU against {plain:.2f} s, {ours / plain:.1f}× as long")
    print("  accuracy", *(f"{a:.1%}" for a in found), "against", *(f"{a:.1%}" for a in theirs))


def attack_call() -> None:
    """PGD-10 on 256 images of 32 px and a small CNN, the median of nine runs of each in turn."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, 1, 1)]
    layers += [nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 8 * 8, 10)]
    model, images, eps = nn.Sequential(*layers).eval(), torch.rand(BATCH, 3, 32, 32), 0.25 / 255
    labels = model(images).argmax(1)

    def plain() -> Tensor:
        pixels = images
        for _ in range(10):
            loss = functional.cross_entropy(model(leaf := pixels.clone().requires_grad_()), labels)
            moved = pixels + eps / 4 * torch.autograd.grad(loss, leaf)[0].sign()
            pixels = (images + (moved - images).clamp(-eps, eps)).clamp(0, 1)
        return pixels

    def ours() -> Tensor:
        return attack(model, images, labels, eps, method="pgd", steps=10, stop_early=False).images

    seconds: dict[Any, list[float]] = {plain: [], ours: []}
    for work in [plain, ours] * 9:
        started = time.process_time()
        work()
        seconds[work].append(time.process_time() - started)
    theirs, own = map(statistics.median, seconds.values())
    fooled = [(model(work()).argmax(1) != labels).float().mean() for work in (ours, plain)]
    print(f"  {own:.2f} s of CPU against {theirs:.2f} s, {own / theirs:.2f}× as long")
    print("  fooled {:.1%} against {:.1%}".format(*fooled))


class Counting(TorchDispatchMode):
    """Counts the operations that would launch a kernel. A view launches none."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[operation.__name__] += not operation.is_view
        return operation(*args, **(kwargs or {}))


def operations() -> None:
    """The difference between a short and a long search that breaks nothing, with a GPU's reads."""
    model, *data = linear_problem(8)
    classifier, leaf = Classifier("", Checkpoint(model, "")), data[0].clone().requires_grad_()
    ones = torch.ones(8, 10)
    with Counting() as inside:
        torch.autograd.grad(classifier(leaf), leaf, ones)
    for study in ("pgd", "apgd"):
        counted = []
        for steps in (100, 200):
            how = {"eps": 1e-6, "settings": {f"{study}.steps": steps}, "progress": False}
            with (
                mock.patch("brittle.engine.model.Model.sync_every", 4),
                mock.patch.object(Tensor, "is_cpu", False),
                Counting() as counting,
            ):
                compare(model, data, study, **how)
            counted.append(counting.counts)
        each = counted[1] - counted[0]
        waits = each.pop("_local_scalar_dense.default") / 100
        own = inside.counts.total()
        outside = each.total() / 100 - own
        print(f"  {study}: {outside:g} operations a step beside the model's {own}; {waits} waits")


def _report(folder: str) -> tuple[float, float]:
    """The CPU seconds and peak megabytes of `brittle report`."""
    script = (
        "import atexit, brittle.cli\n"
        "atexit.register(lambda: print(open('/proc/self/status').read()))\n"
        "brittle.cli.main()"
    )
    seconds, output = _python("-c", script, "report", folder)
    return seconds, int(re.findall(r"VmHWM:\s*(\d+)", output)[0]) / 1024


def _python(*words: str) -> tuple[float, str]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.check_output([sys.executable, *words], text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def report_memory() -> None:
    """Two models under `quick`, five corruptions and a transform, with two columns to slice by."""
    model, images, labels = linear_problem(50_000)
    labels[::5] = (labels[::5] + 1) % 10
    table = pd.DataFrame({"image": list(images.numpy()), "label": labels})
    table = table.assign(camera=table.index % 4, site=table.index % 7)
    how: dict[str, Any] = {"transforms": {"dim": lambda pixels: 0.9 * pixels}, "progress": False}
    how["settings"] = {"corruptions.names": "contrast"}
    with tempfile.TemporaryDirectory() as folder:
        for count in (5000, 50_000):
            out = Path(folder, str(count))
            with mock.patch("brittle.runner.comparison.write_report"):  # which is timed alone
                compare(
                    {"a": model, "b": model}, table[:count], "quick,corruptions", out=out, **how
                )
            seconds, peak = _report(str(out))
            sizes = (f"{f.name} {f.stat().st_size / 1e6:.1f} MB" for f in out.glob("*.html"))
            print(f"  {count:,} images: {seconds:.0f} s, {peak:.0f} MB;", *sizes, flush=True)


def start_up() -> None:
    commands = {"import torch": ("-c", "import torch"), "brittle list": ("-m", "brittle", "list")}
    for name, words in commands.items():
        print(f"  {name}: {min(_python(*words)[0] for _ in range(3)):.1f} s of CPU")


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (whole_run, attack_call, operations, report_memory, start_up)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), nargs="+", default=list(parts))
    for name in parser.parse_args().only:
        print(name)
        parts[name]()
