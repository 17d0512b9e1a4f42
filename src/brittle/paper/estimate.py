"""`brittle paper --dry-run`, which counts passes where `runner/estimate.py` times a sample.

A sample would need the paper's checkpoints and images, and this downloads neither.
"""

import timeit
from collections.abc import Callable, Iterator, Mapping

import torch

from brittle.config.models import ModelSpec
from brittle.config.settings import Settings
from brittle.core import resizing
from brittle.core.resizing import Size
from brittle.data import open_source
from brittle.data.choices import Choices
from brittle.data.neurips import checksums
from brittle.engine.device import choose_device, describe_device, true_fp32
from brittle.models import alias_of, load_model
from brittle.paper.plan import Plan
from brittle.paper.toy.experiment import estimate_seconds
from brittle.runner.estimate import counted_seconds
from brittle.runner.forecast import Estimate, Work
from brittle.studies.plan import plan_measurements

EFFICIENCY = 0.7  # a network's share of the rate that plain matrix products reach
CHECK_PASSES = 200  # about what the checks of one model take
TOY = "The toy experiment:"


def estimate_paper(plan: Plan, settings: Settings) -> Estimate:
    """Estimate the whole plan's time. It takes no finished work into account."""
    device, work, remarks = choose_device(settings.device), [], []
    if plan.parts:
        each = seconds_a_pass(settings)
        work += [found for part in plan.parts for found in _counted(part.settings, each)]
        remarks.append(f"Models: {', '.join(settings.models)}")
    if toy := plan.toy:
        seconds = estimate_seconds(toy)
        work.append(Work("All its studies", toy.seeds, "seeds", seconds, rough=True, heading=TOY))
    return Estimate(work, describe_device(device), [*remarks, *plan.left_out])


def seconds_a_pass(settings: Settings) -> dict[str, float]:
    with true_fp32(device := choose_device(settings.device)):
        specs = settings.models.items()
        return {name: _seconds_a_pass(name, spec, settings.size, device) for name, spec in specs}


def part_seconds(settings: Settings, each: Mapping[str, float]) -> float:
    """The time of one part, with its checks. `each` has the models' seconds for a pass."""
    checks = CHECK_PASSES * sum(each[name] for name in settings.models)
    return checks + sum(work.seconds for work in _counted(settings, each))


def _counted(settings: Settings, each: Mapping[str, float]) -> Iterator[Work]:
    available, models = _count_images(settings), len(settings.models)
    images = min(available, settings.limit or available)
    data = getattr(settings.data, "name", settings.data)
    heading = f"{images} images of {data}, {models} models:"
    for measurement in plan_measurements(settings):
        title, passes = (
            measurement.description.heading,
            round(measurement.total_passes(images, models)),
        )
        seconds = counted_seconds(
            measurement, images, {name: each[name] for name in settings.models}
        )
        yield Work(title, passes, "passes a model", seconds, rough=True, heading=heading)


def _count_images(settings: Settings) -> int:
    if settings.data == "neurips2017":
        return len(checksums()) - 1  # one is the sheet's
    return len(open_source(settings.data, Choices.of(settings)).items)


@torch.no_grad()
def _seconds_a_pass(name: str, spec: ModelSpec, size: Size | None, device: torch.device) -> float:
    if alias := alias_of(spec):
        side = 1024 if device.type == "cpu" else 4096
        matrix = torch.ones(side, side, device=device)
        a_product = _seconds_of(lambda: matrix @ matrix) / side**3
        return a_product * alias.billion_products * 1e9 / EFFICIENCY
    model = load_model(name, spec).to(device)
    sides = resizing.sides(size or model.checkpoint.size or 224)
    pixels = torch.rand(
        4 * max(1, 224 // max(sides)) ** 2, spec.channels or 3, *sides, device=device
    )
    return _seconds_of(lambda: model(pixels)) / len(pixels)


def _seconds_of(work: Callable[[], torch.Tensor]) -> float:
    """The faster of two calls, since the first loads kernels. Reading a value waits for a GPU."""
    return min(timeit.repeat(lambda: work().flatten()[0].item(), number=1, repeat=2))
