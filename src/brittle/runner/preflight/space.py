"""Chooses the pixels that all of a run's models see, and says what that costs each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from brittle.config.settings import Settings
from brittle.core.records import RELEASED
from brittle.core.resizing import Resize, sides
from brittle.core.tensors import chunks
from brittle.data.pixels import PHOTO_CROP, ImageSpace
from brittle.data.source import Source
from brittle.data.stream import Survey
from brittle.models.classifier import Checkpoint
from brittle.models.preprocessing import Preprocessing
from brittle.store.manifest import DataEntry, OwnClean
from brittle.store.merging import check_same, refuse
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel

COST_IMAGES = 100
USUAL_SHAPE = (3, 224, 224)


class Wanted(NamedTuple):
    """What a model says of its input."""

    size: tuple[int, int] | None
    channels: int | None
    preprocessing: Preprocessing | None


def wanted_by(checkpoint: Checkpoint, source: Source) -> Wanted:
    size = checkpoint.size or (None if source.shape else checkpoint.usual_size)
    return Wanted(size, checkpoint.channels, checkpoint.preprocessing)


def _photographs(source: Source, settings: Settings) -> bool:
    """Whether the images come with no preprocessing of their own or of a protocol's."""
    raw = source.crop == PHOTO_CROP or source.kind in ("arrays", "CIFAR")
    return raw and source.kind != "sample" and settings.protocol != "paper"


def _corrupted_arrays(source: Source) -> bool:
    """Such a set is surveyed at one corruption, and the others may add colour."""
    return source.kind == RELEASED and source.shape is not None


def new_space(
    settings: Settings, source: Source, survey: Survey, models: Sequence[Wanted]
) -> ImageSpace:
    channels, height, width = source.shape or USUAL_SHAPE
    if not survey.grey:
        channels = 3
    elif all(model.channels == 1 for model in models) and not _corrupted_arrays(source):
        channels = 1
    if settings.size or source.size:
        height, width = sides(settings.size or source.size or 0)
    elif sizes := [model.size for model in models if model.size]:
        height, width = max(sizes, key=lambda size: size[0] * size[1])

    crop, resize = settings.crop or source.crop, Resize()
    own = {model.preprocessing for model in models if model.preprocessing}
    prepared = survey.sizes == {(height, width)}
    if len(own) == 1 and _photographs(source, settings) and not (settings.crop or prepared):
        crop, resize = own.pop()
    if height != width and resize.fit == "short_side":
        resize = resize.model_copy(update={"fit": "cover"})
    return ImageSpace((channels, height, width), crop, resize)


def stored_space(
    settings: Settings, source: Source, survey: Survey, data: DataEntry, folder: str
) -> ImageSpace:
    """The folder's own space, so that a model that joins later meets the same pixels."""
    shape = (data.shape[0], *sides(settings.size or data.shape[1:]))
    check_same(folder, "images of shape", data.shape, shape, "leave out --size")
    crop = settings.crop or (data.crop if data.resize.always else source.crop)
    check_same(folder, "the crop", data.crop, crop, f"pass --crop {data.crop}")
    if shape[0] == 1 and not survey.grey:
        refuse(folder, "on grey images, which these coloured ones can't join")
    return ImageSpace(data.shape, data.crop, data.resize)


def space_notes(checkpoint: Checkpoint, context: RunContext) -> Iterator[str]:
    space = context.reader.space
    if checkpoint.channels == 1 and space.shape[0] == 3:
        yield (
            "It takes one channel, but the run's images have three, and are attacked in all of "
            "them. Its L2 distances are about 50% longer than in one. A new run of grey models "
            "on grey images has one channel."
        )
    if checkpoint.channels == 3 and space.shape[0] == 1:
        yield (
            "It takes three channels, but the run's images have one, so its attacks stay grey. "
            "They are weaker than on the same images in colour, and L2 distances don't compare."
        )
    if space.resize.always and context.settings.protocol == "paper":
        yield (
            "The folder began with a model's own preprocessing, and keeps it: its images are "
            f"{space.resize.describe(space.crop)}. A new folder gets the paper's."
        )
    if checkpoint.unmatched and _photographs(context.reader.source, context.settings):
        yield (
            "Brittle can't follow its own library's preprocessing, so its accuracy may differ "
            f"there. The run's images are {space.resize.describe(space.crop)}."
        )


def preprocessing_cost(loaded: LoadedModel, context: RunContext) -> tuple[str, OwnClean | None]:
    """Compare the model's clean answers under its own preprocessing and under the run's."""
    checkpoint, reader = loaded.module.checkpoint, context.reader
    source, space, items = reader.source, reader.space, context.items[:COST_IMAGES]
    shape = (space.shape[0], *(checkpoint.size or space.shape[1:]))
    # Tensors of the model's size have been through its pipeline already.
    unsized = source.kind in ("tensors", "dataset") and (source.shape or shape)[1:] != shape[1:]
    if not (checkpoint.preprocessing and (unsized or _photographs(source, context.settings))):
        return "", None
    if (own := ImageSpace(shape, *checkpoint.preprocessing)) == space:
        return "", None

    @torch.no_grad()
    def answers(space: ImageSpace) -> torch.Tensor:
        batches = map(replace(reader, space=space), chunks(items, loaded.batch_size))
        return torch.cat(
            [loaded.judge(torch.stack(b).to(loaded.device)).argmax(1) for b in batches]
        )

    ours, theirs = answers(space).cpu(), answers(own).cpu()
    cost, clean = f"that changes {(ours != theirs).sum()} of its answers", None
    if reader.source.labelled:
        outputs = context.models[loaded.module.name].labels.outputs
        labels = torch.tensor([outputs[item.label] for item in items])
        clean = OwnClean(right=int((theirs == labels).sum()), images=len(items))
        cost = f"it gets {(ours == labels).sum()} right, and {clean.right} its own way"
    text = (
        f"Its own library's images are {_described(own)}, and the run's are {_described(space)}. "
        f"On the first {len(items)}, {cost}."
    )
    return text, clean


def _described(space: ImageSpace) -> str:
    unless = "" if space.resize.always else " unless they have that size"
    return f"{space.resize.describe(space.crop)}, to {space.shape[1]} × {space.shape[2]}{unless}"
