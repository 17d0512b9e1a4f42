"""A user's own corruptions: functions from a batch of pixels to a batch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from brittle.core.errors import BrittleError, gist
from brittle.core.fingerprints import code_fingerprint
from brittle.core.generators import fixed_randomness
from brittle.core.records import TRANSFORMS, Description
from brittle.core.scripts import function_in
from brittle.data.pixels import ROUNDING
from brittle.data.source import Item
from brittle.studies.conditions import Generated, cached
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement, under_conditions
from brittle.studies.task import Sample

TRIAL_IMAGES = 64
CPU = torch.device("cpu")
Transform = Callable[[Any], Any]


def transform_measurement(name: str, given: Any) -> Measurement:
    function = _function(name, given)
    description = Description(
        study=TRANSFORMS,
        condition=name,
        kind="conditions",
        title=f"Transform {name}",
        method="A function of our own, with a seed for each image.",
        settings={"code": code_fingerprint(function), "revision": 1},
    )
    ready = under_conditions(description, {name: partial(_transformed, name, function)})
    return Transformed(**vars(ready), in_8_bits=False)


@dataclass(kw_only=True)
class Transformed(Generated):
    def validate(self, context: RunContext) -> None:
        """Transform the first images, which the run then reuses, and one of them a second time."""
        items = context.items[: min(TRIAL_IMAGES, context.capacity(self.held))]
        task = self.task("", items, seed=context.settings.seed)
        samples, clean = [Sample(item, None) for item in items], torch.stack(context.reader(items))
        (made,) = cached(self.conditions, self.cache, False)(task, samples, clean)
        (again,) = cached(self.conditions, {}, False)(task, samples[:1], clean[:1])
        if not torch.allclose(made.pixels[:1], again.pixels, atol=ROUNDING):
            raise BrittleError(
                f"The transform {self.description.condition!r} gave two results for one image and "
                "seed, so the models wouldn't see the same pixels. Let it draw from torch, "
                "numpy.random or random, which Brittle seeds, and not from a generator of its own."
            )


def _function(name: str, given: Any) -> Transform:
    if isinstance(given, str | os.PathLike):
        file, _, function = os.fspath(given).rpartition(":")
        if not file.endswith(".py"):
            raise BrittleError(f"Write the transform {name!r} as FILE.py:FUNCTION, not as {given}.")
        try:
            with function_in(Path(file).expanduser(), function) as found:
                given = found
        except BrittleError:
            raise
        except Exception as error:  # users' own code raises all kinds
            raise BrittleError(f"Can't load the transform {name!r}. {gist(error)}") from error
    if isinstance(given, type) or not callable(given):
        kind = "a class" if isinstance(given, type) else f"a {type(given).__name__}"
        raise BrittleError(
            f"The transform {name!r} is {kind}. Give a function, or an instance of a torchvision "
            "transform."
        )
    return given  # type: ignore[no-any-return]


@torch.no_grad()
def _transformed(
    name: str, function: Transform, items: Sequence[Item], clean: Tensor, seeds: Tensor
) -> Tensor:
    """Transform each image alone, so that its result doesn't depend on the rest of its batch."""
    made = []
    for item, pixels, seed in zip(items, clean.cpu(), seeds.tolist(), strict=True):
        try:
            with fixed_randomness(CPU, seed):
                output = _call(function, pixels[None].clone())
        except Exception as error:
            raise BrittleError(
                f"The transform {name!r} failed on the image {item.id}. {gist(error)} It is given "
                "a tensor of 1 × channels × height × width, with pixels from 0 to 1."
            ) from error
        if fault := _fault(output, pixels[None].shape):
            raise BrittleError(f"For the image {item.id}, the transform {name!r} returned {fault}")
        made.append(output.float().cpu().clamp(0, 1).as_subclass(Tensor))
    return torch.cat(made).to(clean.device)


def _call(function: Transform, batch: Tensor) -> Any:
    """Call the transform. A torchvision pipeline for training takes one picture, and no batch."""
    steps = [type(step).__name__ for step in getattr(function, "transforms", [function])]
    converters = [step for step in steps if step in ("ToPILImage", "ToTensor", "PILToTensor")]
    if not converters:
        output = function(batch)
        return torch.tensor(output.copy()) if isinstance(output, np.ndarray) else output
    from torchvision.transforms.functional import to_pil_image, to_tensor

    levels = (255 * batch[0]).round().byte()
    output = function(levels if converters[0] == "ToPILImage" else to_pil_image(levels))
    output = to_tensor(output) if isinstance(output, Image.Image) else output
    return (output / 255 if output.dtype == torch.uint8 else output)[None]


def _fault(output: Any, shape: torch.Size) -> str:
    """What is wrong with a transform's output, if anything is."""
    if not isinstance(output, Tensor):
        return f"a {type(output).__name__}. It must return a tensor."
    if output.shape != shape:
        return (
            f"the shape {tuple(output.shape)}, and was given {tuple(shape)}. It must keep the "
            "shape: resize the result back if need be."
        )
    if not output.isfinite().all():
        return "pixels that are NaN or infinite."
    low, high = map(float, output.float().aminmax())
    if low < -ROUNDING or high > 1 + ROUNDING:
        return (
            f"pixels from {low:.3g} to {high:.3g}. They must stay between 0 and 1: end it with "
            "clamp(0, 1), and leave any normalising to the model's 'mean' and 'std'."
        )
    return ""
