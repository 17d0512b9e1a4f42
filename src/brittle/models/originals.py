"""An export takes from its original whatever it doesn't say of its own input and outputs."""

import torch
from torch import Tensor

from brittle.models.classifier import Checkpoint, Classifier
from brittle.models.lent import all_borrowed


def describe_like(export: Checkpoint, original: Checkpoint) -> None:
    if not (export.classes or export.saved_classes):
        export.classes, export.saved_classes = original.classes, original.saved_classes
    export.size, export.channels = (
        export.size or original.size,
        export.channels or original.channels,
    )
    export.preprocessing = export.preprocessing or original.preprocessing
    export.stated |= original.stated & {"crop"}


def normalise_like(export: Classifier, original: Classifier, pixels: Tensor) -> None:
    """Give the export its original's normalisation, if its answers then come nearer.

    An export may have been made with or without that step, and its file doesn't say which.
    """
    ours, theirs = export.checkpoint, original.checkpoint
    if "mean" in ours.stated or (ours.mean, ours.std) == (theirs.mean, theirs.std):
        return
    with torch.no_grad(), all_borrowed(export), all_borrowed(original):
        wanted, before, own = original(pixels), export(pixels), (export.mean, export.std)
        export.mean, export.std = original.mean.clone(), original.std.clone()
        if before.shape == wanted.shape and _gap(export(pixels), wanted) < _gap(before, wanted):
            ours.mean, ours.std, ours.normalised_by = theirs.mean, theirs.std, "its reference"
            ours.stated |= theirs.stated & {"mean"}
        else:
            export.mean, export.std = own


def _gap(outputs: Tensor, wanted: Tensor) -> float:
    """The distance between two sets of outputs, of which either may have been through a softmax."""
    pairs = (outputs, wanted), (outputs, wanted.softmax(1)), (outputs.softmax(1), wanted)
    return min(float(((a - b).norm() / b.norm()).nan_to_num(torch.inf)) for a, b in pairs)
