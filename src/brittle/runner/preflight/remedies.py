"""Probes a model on the run's first images, for what hides its gradient."""

import torch

from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.core.generators import fixed_randomness
from brittle.diagnosis import Diagnosis, images_to_probe, repeats_to_probe
from brittle.models.classifier import Classifier
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel, pixels_of

SURROGATE_IMAGES = 20


def diagnose(loaded: LoadedModel, context: RunContext, first_batch_size: int) -> Diagnosis:
    """Fewer images are probed only if a lack of memory has lowered the batch size since."""
    count = images_to_probe(loaded)
    count = count if loaded.batch_size == first_batch_size else min(count, loaded.batch_size)
    checkpoint, surrogate = loaded.module.checkpoint, loaded.module.surrogate
    images = pixels_of(context.reader, context.items[:count], loaded)
    diagnosis = Diagnosis(loaded, images)
    if surrogate is not None:
        _check_classes(surrogate, loaded)
        diagnosis.check_surrogate(*_agreement(surrogate, loaded, context))
    access = checkpoint.access if surrogate is None else Access.GRADIENTS
    diagnosis.run(access, repeats_to_probe(loaded), checkpoint.draws)
    if access is Access.SCORES and diagnosis.failures:
        checkpoint.access = Access.LABELS
        diagnosis.failures[0].remedy = "It counts as a model that gives only its answer."
    return diagnosis


def _check_classes(surrogate: Classifier, loaded: LoadedModel) -> None:
    with torch.no_grad(), fixed_randomness(loaded.device):
        outputs = surrogate(loaded.probe).shape[1]
    name, classes = loaded.module.name, loaded.module.checkpoint.classes
    if outputs != loaded.outputs.classes:
        raise BrittleError(
            f"{name} has {loaded.outputs.classes} outputs, but its surrogate has {outputs}."
        )
    theirs = surrogate.checkpoint.classes
    if classes and theirs and classes != theirs and sorted(classes) == sorted(theirs):
        raise BrittleError(f"The surrogate of {name} has the same classes in another order.")


def _agreement(surrogate: Classifier, loaded: LoadedModel, context: RunContext) -> tuple[int, int]:
    """On how many clean images the surrogate gives the model's answer, and of how many."""
    items, alike = context.items[:SURROGATE_IMAGES], 0
    for item in items:
        pixels = pixels_of(context.reader, [item], loaded)
        with fixed_randomness(loaded.device):
            answer = loaded.judge(pixels).argmax(1)
        with fixed_randomness(loaded.device), torch.no_grad():
            alike += int(surrogate(pixels).argmax(1) == answer)
    return alike, len(items)
