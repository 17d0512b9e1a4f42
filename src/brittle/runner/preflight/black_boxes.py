"""Identifies a black box, by its files of weights and by its answers between the run's images."""

import hashlib
import mmap
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

from torch import Tensor

from brittle.store.black_boxes import BlackBoxEntry
from brittle.studies.context import RunContext
from brittle.studies.task import LoadedModel

BLENDS = 32
# In onnx.proto, a tensor's external_data has the key "location". This is that key as protobuf
# writes it, with the length of its value, since the package onnx may not be installed.
LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def identify(loaded: LoadedModel, context: RunContext, known: Mapping[str, int]) -> BlackBoxEntry:
    """`known` has the answers that the folder holds already."""
    entry = BlackBoxEntry(weights_files=weights_files(context, loaded), blends=dict(known))
    if not loaded.draws:
        images = {item.id: context.reader.one(item) for item in context.items[: BLENDS + 1]}
        for image, pixels in blends(images):
            if image not in known:
                entry.blends[image] = int(loaded.judge(pixels[None].to(loaded.device)).argmax())
    return entry


def blends(images: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Two models that are right on every image still differ halfway between two classes."""
    for first, second in pairwise(images):
        yield first, (images[first] + images[second]) / 2


def weights_files(context: RunContext, loaded: LoadedModel) -> dict[str, str]:
    """Hash each file that holds weights of an ONNX graph. The graph is in the fingerprint."""
    source = context.settings.models[loaded.module.name].model
    if callable(source) or (file := Path(source).expanduser()).suffix.lower() != ".onnx":
        return {}
    digests = {}
    for name in _locations(file):
        if (weights := file.parent / name).is_file():
            with weights.open("rb") as content:
                digests[name] = hashlib.file_digest(content, "sha256").hexdigest()
    return digests


def _locations(file: Path) -> set[str]:
    names = set()
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as graph:
        for key in LOCATION.finditer(graph):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(key[1]))
            names.add(graph[key.end() : key.end() + length].decode(errors="replace"))
    return names
