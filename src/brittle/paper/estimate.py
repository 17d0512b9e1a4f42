"""A dry run: the work that `brittle paper` would do, and a guess at its time."""

from collections.abc import Iterator

import torch

from brittle.config.models import ModelSpec
from brittle.config.settings import Settings
from brittle.core import resizing
from brittle.core.resizing import Size
from brittle.data import open_source
from brittle.data.choices import Choices
from brittle.data.neurips import checksums
from brittle.engine.calibration import warm_seconds
from brittle.engine.device import choose_device, describe_device, true_fp32
from brittle.models import alias_of, load_model
from brittle.paper.plan import Plan
from brittle.paper.toy.experiment import estimate_seconds
from brittle.runner.progress import duration
from brittle.studies.plan import plan_measurements

EFFICIENCY = 0.7  # a network's share of the rate that plain matrix products reach


def describe_work(plan: Plan, settings: Settings) -> Iterator[str]:
    """It downloads none of the paper's checkpoints, and takes no finished work into account."""
    device, total = choose_device(settings.device), 0.0
    if plan.parts:
        with true_fp32(device):
            specs = settings.models.items()
            each = {n: _seconds_a_pass(n, spec, settings.size, device) for n, spec in specs}
        yield f"Models: {', '.join(settings.models)}"
    for part in plan.parts:
        data, a_pass = part.settings.data, sum(each[name] for name in part.settings.models)
        available = _count_images(part.settings)
        images = min(available, part.settings.limit or available)
        data = getattr(data, "name", data)
        yield f"{images} images of {data}, {len(part.settings.models)} models:"
        for measurement in plan_measurements(part.settings):
            passes = measurement.total_passes(images, len(part.settings.models))
            total += passes * a_pass
            yield (
                f"  {measurement.about.heading:<32}{passes:>14,.0f} passes a model"
                f"{duration(passes * a_pass):>12}"
            )
    if plan.toy:
        total += (seconds := estimate_seconds(plan.toy))
        yield f"The toy experiment, {plan.toy.seeds} seeds: {duration(seconds)}"
    yield from plan.left_out
    yield f"About {duration(total)} in all on {describe_device(device)}. Searches may end sooner."


def _count_images(settings: Settings) -> int:
    if settings.data == "neurips2017":
        return len(checksums()) - 1  # one is the sheet's
    return len(open_source(settings.data, Choices.of(settings)).items)


@torch.no_grad()
def _seconds_a_pass(name: str, spec: ModelSpec, size: Size | None, device: torch.device) -> float:
    if alias := alias_of(spec):
        side = 1024 if device.type == "cpu" else 4096
        matrix = torch.ones(side, side, device=device)
        a_product = warm_seconds(lambda: matrix @ matrix) / side**3
        return a_product * alias.billion_products * 1e9 / EFFICIENCY
    model = load_model(name, spec).to(device)
    sides = resizing.sides(size or model.checkpoint.size or 224)
    pixels = torch.rand(
        4 * max(1, 224 // max(sides)) ** 2, spec.channels or 3, *sides, device=device
    )
    return warm_seconds(lambda: model(pixels)) / len(pixels)
