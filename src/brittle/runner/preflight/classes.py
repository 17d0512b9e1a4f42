"""Matches the data's classes to a model's outputs, and lets only those compete if asked to."""

from collections.abc import Sequence
from dataclasses import replace

from brittle.config.models import ClassOrder
from brittle.core.access import Access
from brittle.core.errors import BrittleError
from brittle.data.labels import LabelMap, map_in_order
from brittle.data.source import Source
from brittle.models.restriction import Restriction
from brittle.runner.cache import ModelCache
from brittle.runner.preflight.background import map_with_background
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel


def match_labels(loaded: LoadedModel, context: RunContext) -> LabelMap:
    name, checkpoint, outputs = loaded.module.name, loaded.module.checkpoint, loaded.outputs.classes
    source, classes, saved = context.reader.source, checkpoint.classes, checkpoint.saved_classes
    if classes and len(classes) != outputs:
        raise BrittleError(f"{name} has {outputs} outputs, but {len(classes)} class names.")
    if not classes and saved and len(saved) <= outputs:  # a fine-tuned head may keep its width
        classes = (*saved, *(f"output {n}" for n in range(len(saved), outputs)))
    if source.labelled and (order := class_order(name, context)):
        return map_in_order(source, name, classes or list(map(str, range(outputs))), order)
    return map_with_background(source, name, outputs, classes)


def class_order(name: str, context: RunContext) -> ClassOrder | None:
    """The order in the model's options, or else the command's, or else the folder's."""
    settings, manifest = context.settings, context.store.manifest()
    stored = manifest.models[name].class_order if manifest and name in manifest.models else None
    return settings.models[name].class_order or settings.class_order or stored


def restricted(loaded: LoadedModel, labels: LabelMap, cache: ModelCache) -> LoadedModel:
    """The same model, without the outputs that no label goes to."""
    name = loaded.module.name
    if len(labels.used) < 2:
        raise BrittleError("--restrict-classes needs labelled images of two classes or more.")
    if loaded.module.checkpoint.access is Access.LABELS:
        raise BrittleError(f"--restrict-classes needs scores, but {name} gives only its answer.")
    cache.restrictions[name] = Restriction(labels.used, loaded.outputs.are_probabilities)
    return replace(loaded, module=cache.get(name))


def restriction_advice(predictions: Sequence[int], labels: LabelMap, source: Source) -> str:
    """Suggest the flag if the data has few of the model's classes, and it answers with others."""
    used, outputs = set(labels.used), len(labels.class_names)
    outside = sum(prediction not in used for prediction in predictions)
    if not (outside and 1 < len(used) <= outputs / 2) or source.kind in ("sample", "NeurIPS-2017"):
        return ""
    return (
        f"The data has {len(used)} of its {outputs} classes, and {outside} of its first "
        f"{len(predictions)} answers are among the others. --restrict-classes lets only the data's "
        "classes compete, as ImageNet-R and ImageNet-A require."
    )
