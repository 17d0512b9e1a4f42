"""Maps ImageNet's classes to a model with 1,001 outputs, of which one is the background."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from brittle.core import imagenet
from brittle.core.errors import BrittleError
from brittle.data.labels import SYNSET, LabelMap, map_labels
from brittle.data.source import Source


def map_with_background(
    source: Source, model: str, outputs: int, classes: Sequence[str] | None
) -> LabelMap:
    """Map labels as usual, except that synsets and ImageNet's names pass over the background."""
    labels = {str(item.label) for item in source.items if item.label is not None}
    if outputs == 1001 and labels and not any(label.lstrip("-").isdigit() for label in labels):
        if classes is None and len(source.classes) != outputs:
            return _shifted(map_labels(source, model, 1000, None), 1, None)
        if classes is not None:
            if not all(map(SYNSET.match, labels)):
                with suppress(BrittleError):
                    return map_labels(source, model, outputs, classes)
            for first in (1, 0):
                if _is_first_class(classes[first]):
                    found = map_labels(source, model, 1000, classes[first : first + 1000])
                    return _shifted(found, first, classes)
    return map_labels(source, model, outputs, classes)


def _is_first_class(name: str) -> bool:
    return name.casefold().startswith((imagenet.synsets()[0], imagenet.names()[0].split(",")[0]))


def _shifted(found: LabelMap, first: int, classes: Sequence[str] | None) -> LabelMap:
    return replace(
        found,
        outputs={label: output + first for label, output in found.outputs.items()},
        method=f"{found.method}, after a background class" if first else found.method,
        class_names=tuple(classes or ("background", *found.class_names)),
        assumed=classes is None,
    )
