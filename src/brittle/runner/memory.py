"""Puts a model on its device with a batch size that fits, and halves that if memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from brittle.core.errors import BrittleError, gist, is_out_of_memory
from brittle.engine.device import default_batch_size
from brittle.engine.model import Model
from brittle.models.choosing import Trial
from brittle.models.classifier import Classifier
from brittle.models.copying import unless_it_fails
from brittle.remedies.remedy import Remedies
from brittle.studies.task import LoadedModel

T = TypeVar("T")
USABLE = 0.6  # of a GPU's free memory; the rest is for the search copies and the attacks' state


def probe_pixels(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Two fixed images of noise."""
    return torch.rand((2, *shape), generator=torch.Generator().manual_seed(0)).to(device)


def trial_on(image: Tensor, device: torch.device, batch_size: int | None) -> Trial:
    """One of the run's images and one of noise, on which its models are verified."""
    noise = probe_pixels(tuple(image.shape), device)[0]
    return Trial(torch.stack([image.to(device), noise]), alone=batch_size == 1)


def set_up(
    classifier: Classifier,
    shape: tuple[int, ...],
    device: torch.device,
    batch_size: int | None,
    remedies: Remedies | None = None,
) -> LoadedModel:
    """Put the classifier on its device, with a batch size that fits there.

    With no `remedies`, it has yet to be probed, and may not be able to run with a gradient.
    """
    draws = remedies.draws if remedies else 0
    size = batch_size or max(1, default_batch_size(device, shape) // (draws or 1))
    try:
        classifier.to(device)
        loaded = Model(classifier, probe_pixels(shape, device), size, classifier.surrogate)
        # No copy can be checked against a model whose gradient is a surrogate's.
        loaded.may_copy = not classifier.checkpoint.surrogate
        loaded.smoothing = classifier.checkpoint.smoothing
        if remedies:
            loaded = loaded.with_remedies(remedies)
            if not batch_size and device.type == "cuda":
                _fit_batch(loaded)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise does_not_fit(classifier.name, device) from error
    return loaded


def does_not_fit(name: str, device: torch.device) -> BrittleError:
    return BrittleError(
        f"{name} doesn't fit on {device}, even on one image or two. Free it, or use another."
    )


def _fit_batch(loaded: LoadedModel) -> None:
    """Lower the batch size to what the GPU can hold of this model's activations."""
    before = torch.cuda.memory_allocated(loaded.device)
    logits = loaded.outputs.of_probe
    with torch.enable_grad(), unless_it_fails():  # a model with a NumPy step keeps no activations
        logits = loaded.logits(loaded.probe.clone().requires_grad_())
    an_image = (torch.cuda.memory_allocated(loaded.device) - before) / len(logits)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(loaded.device)
    while loaded.batch_size > 1 and loaded.batch_size * an_image > USABLE * free:
        loaded.batch_size //= 2


def fits(work: Callable[[], object], loaded: LoadedModel) -> bool:
    """Do the work. If memory runs out, halve the batch, so that the caller can try again."""
    try:
        work()
        return True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = gist(error)  # cuDNN's message has other causes too
    if loaded.batch_size == 1:
        raise BrittleError(
            f"{loaded.module.name} runs out of memory even on one image at a time. Free the "
            "device, or use another, and run the same command: it goes on from what was saved. "
            + cause
        )
    loaded.halve_batch()  # out here, where the traceback no longer holds the tensors
    return False


def retry_until_it_fits(work: Callable[[], T], loaded: LoadedModel) -> T:
    """Do work that can be repeated, halving the batch until it fits in memory."""
    results: list[T] = []
    while not fits(lambda: results.append(work()), loaded):
        pass
    return results[0]
