"""Finds the images and their labels among arrays, and serves the images as tensors."""

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from brittle.core import limits
from brittle.core.errors import BrittleError, some_of
from brittle.data.array_files import (
    IDX_NAME,
    Arrays,
    StoredArray,
    array_name,
    arrays_in,
    open_array,
    open_npz,
)
from brittle.data.choices import ALL, IMAGE_NAMES, LABEL_NAMES, NO_LABELS, Choices
from brittle.data.classes import name_rows, numbering_of
from brittle.data.packed import check_count, list_split
from brittle.data.pixels import checked_range
from brittle.data.source import Item, Source
from brittle.data.splits import is_split_heading, split_of

CLASS_NAMES = ("classes", "class_names", "label_names")
IMAGE_WORD = re.compile(rf"(?<![a-z])({'|'.join(IMAGE_NAMES)})(?![a-z])")
RANGE_ROWS = 32  # that show whether floating-point pixels run to 1 or to 255
EMNIST = "EMNIST stores its images transposed. They are read as stored, as torchvision reads them."


@dataclass(kw_only=True)
class ArraySource(Source):
    threadsafe: ClassVar[bool] = True
    images: Any  # gives an array for each row
    layout: str
    crop: float = 1.0
    in_levels: bool = False  # and not from 0 to 1, though they are not uint8

    def read(self, item: Item) -> tuple[Tensor, str]:
        stored = channels_first(self.images[item.place], self.layout)
        digest = hashlib.sha256(str(stored.shape).encode() + stored.tobytes()).hexdigest()
        pixels = torch.from_numpy(self.depth.shares(stored) if self.in_levels else stored)
        return checked_range(pixels, f"{item.id} of {self.name}"), digest


def channels_first(image: NDArray[Any], layout: str) -> NDArray[Any]:
    image = image[None] if layout == "nhw" else image
    return np.array(image.transpose(2, 0, 1) if layout == "nhwc" else image, order="C")


def layout_of(images: StoredArray, given: str | None) -> str:
    """Tell where the channels are, and refuse an array that no layout fits."""
    name, shape = images.file, images.shape
    check_count(name, len(images) if shape else 0)
    fits = {
        "nchw": len(shape) == 4 and shape[1] in (1, 3),
        "nhwc": len(shape) == 4 and shape[3] in (1, 3),
        "nhw": len(shape) == 3 and (given is not None or not {1, 3} & {*shape[1:]}),
    }
    found = [layout for layout, fit in fits.items() if fit and given in (None, layout)]
    if len(found) > 1:
        raise BrittleError(
            f"The images in {name} have the shape {shape}, so their channels may be first or last. "
            "Pick with --data-layout: nchw or nhwc."
        )
    if not found or not all(shape):
        raise BrittleError(
            f"The array in {name} has the shape {shape}, which is not {given or 'a set of images'}."
            " Images are N × C × H × W, N × H × W × C or N × H × W, with 1 or 3 channels "
            "(--data-layout nchw, nhwc or nhw)."
        )
    height, width = shape[2:] if found[0] == "nchw" else shape[1:3]
    if height * width > limits.IMAGE_PIXELS or max(height, width) > limits.RUN_SIDE:
        raise BrittleError(
            f"The images in {name} are {height} × {width}, larger than the limit of "
            f"{limits.RUN_SIDE} a side for arrays."
        )
    return found[0]


def open_archive(file: Path, choices: Choices) -> ArraySource:
    """Open an `.npz` file. If it has no labels, they may be in a file beside it."""
    own = Arrays(open_npz(file))
    key, choices, notes = _pick_images(str(file), own, choices)
    if _vectors(key, own) and not (file.parent / (choices.label_column or "")).is_file():
        labels = _labels(str(file), key, own, choices)
    else:
        alias = file.stem if len(own) == 1 else f"{file.stem}/{key}"
        labels = _labels_beside(file, alias, own[key], choices)
    source = _source(str(file), key, own, labels, choices)
    source.notes += notes
    return source


def open_array_folder(folder: Path, choices: Choices) -> ArraySource:
    arrays = arrays_in(folder)
    key, choices, notes = _pick_images(str(folder), arrays, choices)
    source = _source(str(folder), key, arrays, _labels(str(folder), key, arrays, choices), choices)
    source.notes += notes
    return source


def open_array_file(file: Path, choices: Choices) -> ArraySource:
    """Open one array of images, with the labels that lie beside it."""
    choices.allow(file, "split", "label_column", "data_layout")
    key, images = str(array_name(file)), open_array(file)
    layout_of(images, choices.data_layout)
    labels = _labels_beside(file, key, images, choices)
    arrays = Arrays(arrays_in(file.parent, whole_sets=False).held | {key: images})
    return _source(str(file), key, arrays, labels, choices)


def _pick_images(name: str, arrays: Arrays, choices: Choices) -> tuple[str, Choices, list[str]]:
    """The key of the images, what is left to pick among their rows, and any notes."""
    if not (images := [key for key in arrays if len(arrays[key].shape) > 2]):
        held = some_of([f"{key} {array.shape}" for key, array in arrays.items()]) or "nothing"
        raise BrittleError(
            f"{name} has no array of images, which needs 3 or 4 axes. It holds {held}."
        )
    splits, notes = list(dict.fromkeys(filter(None, map(split_of, images)))), list[str]()
    if splits and (choices.split or not choices.image_column):
        split, notes = choices.part(name, splits)
        images = [key for key in images if split_of(key) == split]
        choices = replace(choices, split=ALL) if len(splits) > 1 else choices
    return choices.image(name, images), choices, notes


def _source(
    name: str, key: str, arrays: Arrays, labels: StoredArray | None, choices: Choices
) -> ArraySource:
    images = arrays[key]
    layout = layout_of(images, choices.data_layout)
    first = images[: 1 if images.dtype.kind != "f" else RANGE_ROWS]
    if images.dtype.kind not in "buif":
        raise BrittleError(f"The images in {name} are of the type {images.dtype}, not numbers.")
    source = ArraySource(name=name, kind="arrays", items=[], images=images, layout=layout)
    source.shape = channels_first(first[0], layout).shape
    # A normalised set has negative pixels, and is refused with that cause.
    is_levels = first.min() >= 0 and first.max() > 5
    source.in_levels = is_levels if first.dtype.kind == "f" else first.dtype not in (bool, np.uint8)
    if IDX_NAME.fullmatch(images.file.name) and key.startswith("emnist"):
        source.notes.append(EMNIST)

    written = [None] * len(images) if labels is None else read_labels(labels, len(images))
    archive = key[: key.rfind("/") + 1]
    own = {k.removeprefix(archive): k for k in arrays if k.startswith(archive) or "/" not in k}
    lists = [arrays[own[k]] for k in CLASS_NAMES if k in own and arrays[own[k]].dtype.kind in "OSU"]
    names = lists[0][:].astype(str).ravel().tolist() if lists and labels is not None else []
    splits = {
        heading: arrays[k][:].astype(str)
        for heading, k in own.items()
        if is_split_heading(heading) and choices.split != ALL
        if arrays[k].shape == (len(images),) and arrays[k] != labels
    }
    named = name_rows(source, written, [numbering_of(names)] * len(written))
    list_split(source, named, splits, choices, part=key)
    return source


def _vectors(images: str, arrays: Arrays) -> list[str]:
    """The arrays that may be these images' labels: by their name, or by their length."""
    count, paired = len(arrays[images]), _paired(images) | {*LABEL_NAMES}
    return [
        key
        for key, array in arrays.items()
        if len(array.shape) in (1, 2) and key not in CLASS_NAMES and not is_split_heading(key)
        if len(array) == count or len(arrays) == 2 or key.casefold() in paired
    ]


def _paired(images: str) -> set[str]:
    """The names that go with the images': y_test with x_test, and val_labels with val."""
    name = images.casefold()
    spans = [word.span() for word in IMAGE_WORD.finditer(name)]
    paired = {f"{name[:start]}{label}{name[end:]}" for start, end in spans for label in LABEL_NAMES}
    return paired | {f"{name}{gap}{label}" for gap in "_-" for label in LABEL_NAMES}


def _labels(
    name: str, images: str, arrays: Arrays, choices: Choices, together: bool = True
) -> StoredArray | None:
    """Find the labels by name, or as the other of two arrays that were saved `together`."""
    others = [key for key in arrays if key != images]
    named = [key for key in others if key.casefold() in _paired(images)]
    named = named or [key for key in others if key.casefold() in LABEL_NAMES]
    if choices.label_column:
        key = choices.label(name, others)
    elif named:
        key = choices.label(name, named, named)
    elif together and len(arrays) == 2:  # as numpy.savez(file, images, labels) leaves them
        key = choices.label(name, vectors := _vectors(images, arrays), vectors)
    else:
        count = len(arrays[images])
        key = choices.label(name, [k for k in _vectors(images, arrays) if len(arrays[k]) == count])
    return arrays[key] if key else None


def _labels_beside(
    file: Path, key: str, images: StoredArray, choices: Choices
) -> StoredArray | None:
    if choices.label_column == NO_LABELS:
        return None
    if choices.label_column and (path := file.parent / choices.label_column).is_file():
        if path.suffix.lower() != ".npz":
            return open_array(path)
        members = open_npz(path)
        return members[str(Choices().label(path, list(members) or [path.stem], list(members)))]
    # An archive that has images of its own keeps its labels for those.
    beside = Arrays(arrays_in(file.parent, whole_sets=False).held | {key: images})
    labels = _labels(str(file), key, beside, choices, together=False)
    for sheet in sorted(file.parent.iterdir()) if labels is None else ():
        if sheet.is_file() and sheet.stem.casefold() in _paired(key) | {*LABEL_NAMES}:
            raise BrittleError(
                f"{sheet} may hold the labels of {file.name}, but an array's labels must be an "
                f"array too. Save them as {sheet.stem}.npy, or pass --label-column {NO_LABELS}."
            )
    return labels


def read_labels(labels: StoredArray, count: int) -> list[Any]:
    """Read a label for each image, from a vector, a column or one-hot rows."""
    if labels.shape[:1] != (count,) or len(labels.shape) > 2 or not labels.size:
        raise BrittleError(
            f"The labels in {labels.file} have the shape {labels.shape}, but there are {count} "
            "images. Pick others with --label-column, or none."
        )
    values = labels[:].reshape(count, -1)
    if values.shape[1] == 1:
        return list((values.astype(str) if values.dtype.kind == "S" else values)[:, 0].tolist())
    if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
        raise BrittleError(
            f"The labels in {labels.file} have {values.shape[1]} values for each image, and are "
            "not one-hot. Each image needs one class."
        )
    return list(values.argmax(1).tolist())
