"""Chooses the pixels that all of a run's models see, and says what that costs each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch

from brittle.config.settings import Settings
from brittle.core.decoding import Decoding
from brittle.core.errors import BrittleError, is_out_of_memory
from brittle.core.records import RELEASED
from brittle.core.resizing import Resize, sides
from brittle.core.tensors import chunks
from brittle.data.pixels import PHOTO_CROP, ImageSpace
from brittle.data.source import Source
from brittle.data.stream import DARK, Survey
from brittle.models.choosing import runs_on
from brittle.models.classifier import Checkpoint, Classifier
from brittle.models.preprocessing import Preprocessing
from brittle.runner.memory import does_not_fit, probe_pixels
from brittle.store.manifest import DataEntry, OwnClean
from brittle.store.merging import check_same, refuse
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel

COST_IMAGES = 100
USUAL_SHAPE = (3, 224, 224)
SQUASHED = Resize(fit="squash")


class Wanted(NamedTuple):
    """What a model says of its input, or shows."""

    size: tuple[int, int] | None
    usual_size: tuple[int, int] | None
    channels: int | None
    preprocessing: Preprocessing | None
    needs_enlarging: bool  # it fails on the files at their own size, and not at the usual one


def wanted_by(
    model: Classifier, settings: Settings, source: Source, survey: Survey, device: torch.device
) -> Wanted:
    known, shared = model.checkpoint, _shared_size(settings, survey)
    usual = None if source.shape else known.usual_size
    guess, needs_enlarging = usual or USUAL_SHAPE[1:], False

    def takes(size: tuple[int, int]) -> bool:
        return runs_on(model, probe_pixels((3, *size), device)[:1])

    is_open = not (known.size or settings.size or source.size or source.shape)
    if is_open and shared and prod(shared) <= prod(guess):
        try:
            needs_enlarging = not takes(shared) and takes(guess)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise does_not_fit(model.name, device) from error
    return Wanted(known.size, usual, known.channels, known.preprocessing, needs_enlarging)


def _shared_size(settings: Settings, survey: Survey) -> tuple[int, int] | None:
    sizes = survey.sizes_under(_decoding(settings, Decoding()))
    return min(sizes) if len(sizes) == 1 else None


def stated_settings(context: RunContext) -> list[str]:
    """Which settings for the pixels the user has given, now or to the folder before."""
    settings, manifest = context.settings, context.store.manifest()
    stated = {key for key in ("size", "crop", "alpha", "exif") if getattr(settings, key)}
    stated |= {"crop"} if settings.squash else set()
    return sorted(stated.union(manifest.data.stated if manifest else ()))


def _decoding(settings: Settings, default: Decoding) -> Decoding:
    return Decoding(alpha=settings.alpha or default.alpha, exif=settings.exif or default.exif)


def are_photographs(source: Source, settings: Settings) -> bool:
    """Whether the images come with no preprocessing of their own or of a protocol's."""
    raw = source.crop == PHOTO_CROP or source.kind in ("arrays", "CIFAR")
    return raw and source.kind != "sample" and settings.protocol != "paper"


def _corrupted_arrays(source: Source) -> bool:
    """Such a set is surveyed at one corruption, and the others may add colour."""
    return source.kind == RELEASED and source.shape is not None


def new_space(
    settings: Settings, source: Source, survey: Survey, models: Sequence[Wanted]
) -> ImageSpace:
    if 0 < survey.brightest <= DARK and source.depth.brightest is None:
        raise BrittleError(
            f"No pixel of {source.name} is above 1/255 of white, as if they were divided by 255 "
            "twice, so every radius would be 255 times too large. Multiply them by 255. If a "
            "model was trained on such pixels, give it 'mean' = 0 and 'std' = 255 in its options."
        )
    decoding = _decoding(settings, Decoding())
    shared = _shared_size(settings, survey)
    channels, height, width = source.shape or USUAL_SHAPE
    if not survey.grey:
        channels = 3
    elif all(model.channels == 1 for model in models) and not _corrupted_arrays(source):
        channels = 1
    if settings.size or source.size:
        height, width = sides(settings.size or source.size or 0)
    else:
        # Small images of one size were most likely made for the models. Large ones are raw.
        may_keep = not any(model.needs_enlarging for model in models)
        guesses = [model.usual_size or (height, width) for model in models if not model.size]
        sizes = [model.size for model in models if model.size]
        if may_keep and guesses and shared and prod(shared) <= max(map(prod, guesses)):
            sizes = sizes or [shared]
        else:
            sizes += [model.usual_size for model in models if model.usual_size and not model.size]
        height, width = max(sizes or [(height, width)], key=prod)

    crop, resize = settings.crop or source.crop, Resize()
    own = {model.preprocessing for model in models if model.preprocessing}
    prepared = shared == (height, width)
    if settings.squash:
        crop, resize = settings.crop or 1.0, SQUASHED
    elif len(own) == 1 and are_photographs(source, settings) and not (settings.crop or prepared):
        crop, resize = own.pop()
    if height != width and resize.fit == "short_side":
        resize = resize.model_copy(update={"fit": "cover"})
    return ImageSpace((channels, height, width), crop, resize, decoding)


def stored_space(
    settings: Settings, source: Source, survey: Survey, data: DataEntry, folder: str
) -> ImageSpace:
    """The folder's own space, so that a model that joins later meets the same pixels."""
    shape = (data.shape[0], *sides(settings.size or data.shape[1:]))
    check_same(folder, "images of shape", data.shape, shape, "leave out --size")
    is_kept = data.resize.always or data.resize.fit == "squash" or "crop" in data.stated
    crop = settings.crop or (data.crop if is_kept else source.crop)
    if settings.squash and data.resize.fit != "squash":
        refuse(folder, "whose images aren't squashed", "leave out --squash")
    if settings.crop and not settings.squash and data.resize == SQUASHED:
        refuse(folder, "whose images are squashed", "pass --squash")
    for key, value in _decoding(settings, data.decoding):
        check_same(folder, f"--{key}", getattr(data.decoding, key), value, f"leave out --{key}")
    check_same(folder, "the crop", data.crop, crop, f"pass --crop {data.crop}")
    if shape[0] == 1 and not survey.grey:
        refuse(folder, "on grey images, which these coloured ones can't join")
    return ImageSpace(data.shape, data.crop, data.resize, data.decoding)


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
    if checkpoint.unmatched and are_photographs(context.reader.source, context.settings):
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
    if not (checkpoint.preprocessing and (unsized or are_photographs(source, context.settings))):
        return "", None
    if loaded.smoothing:  # its library's pipeline has no noise, so is another classifier's
        return "", None
    own = ImageSpace(shape, *checkpoint.preprocessing, space.decoding)
    own_pixels = replace(reader, space=own).one
    if own == space or all(torch.equal(reader.one(item), own_pixels(item)) for item in items):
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
