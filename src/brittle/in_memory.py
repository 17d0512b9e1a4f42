"""`brittle.attack`: one attack on tensors, for a training loop or a notebook."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from brittle.attacks import ATTACKS, OWN_NORM
from brittle.attacks.base import Attack, MinimizationAttack, Targetable, Unchanged
from brittle.attacks.pgd import PGD
from brittle.attacks.quick_pgd import QuickPGD
from brittle.attacks.search import Problem, Result, Search
from brittle.attacks.targets import BY_LOGITS, RANDOM, random_target, targets_by_logits
from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.generators import fixed_randomness
from brittle.core.radii import parse_radii
from brittle.core.randomness import content_keys
from brittle.core.seeding import image_seed
from brittle.core.tensors import chunks
from brittle.data.pixels import ROUNDING
from brittle.diagnosis import Diagnosis, images_to_probe
from brittle.engine.device import default_batch_size, true_fp32
from brittle.engine.judge import judge
from brittle.engine.model import Model
from brittle.engine.pool import RunOptions
from brittle.engine.rows import Image, batch_of
from brittle.engine.run import run
from brittle.models.borrowed import Borrowed, in_evaluation_mode

REPEATS = 8  # passes that look for randomness; more would slow a training loop


class Adversarial(NamedTuple):
    """What `brittle.attack` returns: the attacked images, and which of them fool the model."""

    images: Tensor
    success: Tensor


def attack(
    model: Callable[[Tensor], Any],
    images: Tensor,
    labels: Tensor | Sequence[int],
    eps: float | str,
    *,
    method: str | type[Attack] = "strong",
    norm: str = "linf",
    seed: int = 0,
    stop_early: bool = True,
    **settings: Any,
) -> Adversarial:
    """Attack a batch of images, and return the attacked images and which of them fool the model.

    The model is attacked in evaluation mode. Its mode, buffers and gradients, and the global random
    generators, are left as they were. If it is random or hides its gradient, the attack adapts.
    Nothing is written or printed.

    Args:
        model: A module or a function that takes the images as they are, and returns logits.
        images: Pixels from 0 to 1, as a tensor of shape N × C × H × W.
        labels: The right class of each image, as the number of an output.
        eps: The radius in pixel units, such as `8 / 255`.
        method: The name of an attack, such as `"pgd"`, or your own subclass of
            `FixedEpsilonAttack` or `MinimizationAttack`.
        norm: The norm of the radius: `"linf"`, `"l2"`, `"l1"` or `"l0"`.
        seed: Together with an image's own pixels, this fixes its randomness.
        stop_early: Whether an image's search ends at its first adversarial example. With False,
            every image takes all its steps, as adversarial training needs.
        **settings: `batch_size`, `draws`, and the attack's own settings, such as `steps=10`.
            `target` is a class, one class for each image, `"random"`, `"runner-up"` or
            `"least-likely"`.

    Returns:
        The named tuple `(images, success)`, in the order of the input and on its device. `success`
        is the model's verdict on the image that is returned. Where no adversarial example was
        found, that image is the point that came nearest to one.

    Raises:
        BrittleError: For input that can't be used. The message names the cause and the fix.

    Example:
        >>> adversarial, success = brittle.attack(model, images, labels, eps=8 / 255)
        >>> robust_accuracy = 1 - success.float().mean()
    """
    _check_images(images)
    target, batch_size = settings.pop("target", None), settings.pop("batch_size", None)
    draws = settings.pop("draws", 0)
    name, chosen = _chosen(method, norm, settings, targeted=target is not None)
    radius = _radius(eps, chosen)
    chosen = chosen.for_images(images.shape[1:], [radius])
    if not (isinstance(draws, Integral) and int(draws) >= 0):
        raise BrittleError(f"draws must be a whole number from 0 up, not {draws!r}.")
    if batch_size is not None and not (isinstance(batch_size, Integral) and int(batch_size) > 0):
        raise BrittleError(f"batch_size must be a positive whole number, not {batch_size!r}.")
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
        raise BrittleError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if not callable(model) or isinstance(model, type):
        raise BrittleError(f"model must be an nn.Module or a function, not {model!r}.")
    if len(images) == 0:
        return Adversarial(images.detach().clone(), images.new_zeros(0, dtype=torch.bool))

    borrowed, seed = Borrowed(model, images), int(seed)
    device = borrowed.device
    with true_fp32(device), fixed_randomness(device, seed):
        clean = images.detach().to(device, torch.float32).clamp(0, 1).contiguous()
        with in_evaluation_mode(borrowed, clean, alone=batch_size == 1):
            size = batch_size or default_batch_size(device, clean.shape[1:])
            wrapped = _remedied(
                Model(borrowed, clean[:2], size, may_copy=False), clean, chosen, draws
            )
            keys = content_keys(clean)
            aims = _classes("labels", labels, len(clean), wrapped.outputs.classes)
            if target is not None:
                aims = _targets(target, wrapped, clean, aims, keys, seed)
            rows = [
                Image(key, image_seed((seed,), key), aim, pixels.detach)
                for key, aim, pixels in zip(keys, aims, clean, strict=True)
            ]
            problem = wrapped.problem(name, (radius,), stop_early)
            results = _results(wrapped, chosen, rows, problem, seed)
        # Half precision would round the perturbation, so such input comes back in fp32.
        dtype = torch.promote_types(images.dtype, torch.float32)
        pixels = [
            row.pixels if r.pixels is None else r.pixels
            for row, r in zip(rows, results, strict=True)
        ]
        success = torch.tensor([result.fooled for result in results], device=images.device)
        return Adversarial(torch.stack(pixels).to(images.device, dtype), success)


def _remedied(model: Model[Any], clean: Tensor, attack: Attack, draws: int) -> Model[Any]:
    """Probe the model, and give its searches the remedies that they need."""
    diagnosis = Diagnosis(model, clean[: images_to_probe(model)])
    diagnosis.run(attack.access, REPEATS, draws)
    if diagnosis.remedies.draws and isinstance(attack, MinimizationAttack):
        raise BrittleError(
            "The model is random, so no distance is the least that fools it. Choose a method that "
            "searches within eps, such as 'strong' or 'pgd'."
        )
    if diagnosis.failures and not diagnosis.is_constant:
        raise BrittleError(
            "This attack would fail on the model, and make it look robust. "
            f"{diagnosis.failures[0].measured} Or choose a method that needs only the model's "
            "answers, such as 'hopskipjump'."
        )
    return model.with_remedies(diagnosis.remedies)


def _results(
    model: Model[Any], attack: Attack, images: Sequence[Image], problem: Problem, seed: int
) -> list[Result]:
    """The judge's verdict on each image's example, or else on its best point."""
    (eps,), threat = problem.radii, attack.threat_model

    def judged(candidates: dict[Image, Tensor | None]) -> Iterator[tuple[Image, Result]]:
        for part in chunks(list(candidates), model.batch_size):
            clean = torch.stack([image.pixels for image in part])
            batch = batch_of(clean, part, [Search(Unchanged(), eps)] * len(part), seed, "")
            pairs = zip(map(candidates.get, part), threat.origin(clean), strict=True)
            points = torch.stack([origin if point is None else point for point, origin in pairs])
            yield from zip(part, judge(model, batch, points, threat, attack.criterion), strict=True)

    results: dict[Image, Result] = {}
    if problem.stop_early or isinstance(attack, MinimizationAttack):
        results = {image: r for image, r in judged(dict.fromkeys(images)) if r.fooled}
    plans = ((image, attack.plan(problem)) for image in images if image not in results)
    may_overshoot = type(attack) in ATTACKS.values() and not attack.counted()
    options = RunOptions(seed, problem.name, keep_best=True, may_overshoot=may_overshoot)
    best: dict[Image, Tensor | None] = {}
    failures = 0
    for image, by_radius in chain.from_iterable(run(model, plans, options)):
        found = next(iter(by_radius.values()), Result())  # there is none at the radius 0
        failures += found.failed
        if found.pixels is not None and found.pixels is found.best:  # the judge has seen it
            results[image] = found
        elif not found.fooled:
            best[image] = found.best
        elif isinstance(attack, MinimizationAttack) and (found.distance or 0) > eps:
            assert found.pixels is not None
            ends = found.pixels[None], image.pixels[None], image.pixels.new_tensor([eps])
            best[image] = attack.threat.project(*ends)[0]
        else:
            results[image] = found
    _report_failures(failures, len(images))
    results.update(judged(best))
    return [results[image] for image in images]


def _report_failures(failures: int, count: int) -> None:
    if failures == count:
        raise BrittleError("The model's logits or its gradient are NaN on every image.")
    if failures:
        warnings.warn(
            f"The model's logits or its gradient were NaN on {failures} of the {count} images. "
            "Those attacks could not finish, so False in `success` doesn't mean robust there.",
            stacklevel=4,
        )


def _check_images(images: Any) -> None:
    if not isinstance(images, Tensor):
        raise BrittleError(f"images must be a torch.Tensor, not a {type(images).__name__}.")
    if images.ndim != 4 or 0 in images.shape[1:]:
        hint = " For one image, pass images[None]." if images.ndim == 3 else ""
        raise BrittleError(
            f"images must have the shape N × C × H × W, not {tuple(images.shape)}.{hint}"
        )
    if not images.is_floating_point():
        raise BrittleError(
            f"images must be floats from 0 to 1, not {images.dtype}. For bytes, pass images / 255."
        )
    low, high = map(float, images.detach().aminmax()) if len(images) else (0, 1)
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        if not math.isfinite(high - low):
            raise BrittleError("images has pixels that are NaN or infinite.")
        fix = (
            "They look like 0 to 255: pass images / 255."
            if low >= 0 and high > 5
            else "They look normalised: pass plain pixels, and normalise them inside the model."
        )
        raise BrittleError(f"images has pixels from {low:.3g} to {high:.3g}, not 0 to 1. {fix}")


def _chosen(method: Any, norm: str, settings: dict[str, Any], targeted: bool) -> tuple[str, Attack]:
    """The attack's name, and the attack with these settings."""
    if isinstance(method, type) and issubclass(method, Attack):
        name, kind = method.__name__, method
    elif isinstance(method, str) and method.casefold() in ATTACKS:
        name, kind = method.casefold(), ATTACKS[method.casefold()]
        norm = OWN_NORM.get(name, norm) if norm == "linf" else norm
    elif not isinstance(method, str):
        raise BrittleError(
            "method must be an attack's name, or a subclass of FixedEpsilonAttack or "
            f"MinimizationAttack, not {method!r}."
        )
    elif method == "pgd_quick":
        raise BrittleError("For quick PGD, pass method='pgd' and quick=True.")
    else:
        raise BrittleError(
            f"There is no method {method!r}.{did_you_mean(str(method), ATTACKS)} The methods are "
            f"{', '.join(ATTACKS)}."
        )
    if norm not in kind.radii:
        ways = " or ".join(f"norm={each!r}" for each in kind.radii)
        raise BrittleError(f"{name} doesn't work in the norm {norm!r}. Pass {ways}.")
    if targeted and not issubclass(kind, Targetable):
        raise BrittleError(
            f"{name} has no targeted form. Leave out target, or choose another method."
        )
    chosen = kind.read({**settings, "norm": norm, **({"target": "given"} if targeted else {})})
    is_quick = isinstance(chosen, PGD) and chosen.quick
    return name, QuickPGD(**dict(chosen)) if is_quick else chosen


def _radius(eps: Any, attack: Attack) -> float:
    if isinstance(attack, MinimizationAttack) and isinstance(eps, float) and eps == math.inf:
        return eps
    radius, *others = parse_radii(eps, attack.norm)
    if others:
        raise BrittleError("eps must be one radius. For several, call attack once for each.")
    return radius


def _classes(name: str, given: Any, count: int, classes: int) -> list[int]:
    """Check that there is one output's number for each image."""
    try:
        numbers = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise BrittleError(f"{name} must be class numbers, as a tensor or a list.") from None
    if numbers.shape != (count,):
        hint = f" For one-hot rows, pass {name}.argmax(1)." if numbers.shape[1:2] > (1,) else ""
        raise BrittleError(
            f"{name} must have the shape ({count},), one class for each image, not "
            f"{tuple(numbers.shape)}.{hint}"
        )
    for number in numbers.tolist():
        if number not in range(classes):
            raise BrittleError(
                f"{name} must be whole numbers from 0 to {classes - 1}, since the model has "
                f"{classes} classes, but one is {number}."
            )
    return numbers.long().tolist()


def _targets(
    target: Any, model: Model[Any], clean: Tensor, labels: list[int], keys: list[str], seed: int
) -> list[int]:
    if not isinstance(target, str):
        each = [target] * len(labels) if np.ndim(target) == 0 else target
        return _classes("target", each, len(labels), model.outputs.classes)
    if target == RANDOM:
        outputs = range(model.outputs.classes)
        return [random_target(*row, outputs, seed) for row in zip(keys, labels, strict=True)]
    if target not in BY_LOGITS:
        rules = ", ".join(map(repr, (RANDOM, *BY_LOGITS)))
        raise BrittleError(f"target must be class numbers or one of {rules}, not {target!r}.")
    logits = torch.cat([model.judge(part) for part in clean.split(model.batch_size)])
    return targets_by_logits(logits, torch.tensor(labels, device=clean.device), target)
