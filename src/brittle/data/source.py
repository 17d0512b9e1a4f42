"""A list of images whose pixels are read only when they are needed."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from brittle.core.seeding import keyed_seed
from brittle.data.depth import Depth
from brittle.data.pixels import PHOTO_CROP, view

WHOLE_BYTES = 2**26  # a larger file is judged by its header, before the rest is read
Label = str | int | None  # text is a name, a synset or a written number; an int is an output


@dataclass(frozen=True, slots=True)
class Item:
    id: str
    label: Label
    place: str | int  # a file's path, or a position in a dataset


@dataclass(kw_only=True)
class Source(ABC):
    threadsafe: ClassVar[bool] = False  # a user's dataset may not bear being read from two threads
    name: str
    kind: str
    items: list[Item]
    classes: tuple[str, ...] = ()  # the source's own order of its class names
    numbers: dict[str, int] = field(default_factory=dict)  # its own number for each, if it has any
    goes_by_number: bool = False  # where a model has other names for as many classes
    depth: Depth = field(default_factory=Depth)
    crop: float = PHOTO_CROP
    shape: tuple[int, ...] | None = None  # channels × height × width, if it is already tensors
    size: tuple[int, int] | None = None  # if its images must be taken at their own size
    notes: list[str] = field(default_factory=list)
    other_splits: set[str] = field(default_factory=set)  # the ids of the rows that were not picked
    columns: Any = None  # a DataFrame of the table's other columns, by image id, if it has any
    label_column: str = ""

    @property
    def labelled(self) -> bool:
        return self.items[0].label is not None

    def fetch(self, items: Sequence[Item]) -> None:  # noqa: B027
        """Make these items readable. Only a remote or packed source has anything to do."""

    @abstractmethod
    def read(self, item: Item) -> tuple[Image.Image | Tensor, str]:
        """The image, and a digest of its content."""

    def digest(self, item: Item) -> str:
        return self.read(item)[1]

    def keep_ids(self, known: Mapping[str, str]) -> None:
        """Give files the ids that a run folder knows them by, which may start from another folder.

        `known` has the digest of each of those ids.
        """
        if not known or known.keys() <= {item.id for item in self.items}:
            return
        first, digest = next(iter(known.items()))
        files = {item.place: item for item in self.items if isinstance(item.place, str)}
        alike = (path for path in files if path.endswith(first) and Path(path).is_file())
        if path := next((path for path in alike if self.digest(files[path]) == digest), None):
            paths = {path.removesuffix(first) + image: image for image in known}
            ids = {files[path].id: image for path, image in paths.items() if path in files}
            self.items = [replace(item, id=ids.get(item.id, item.id)) for item in self.items]
            self.columns = None if self.columns is None else self.columns.rename(index=ids)

    def shuffled(self, seed: int) -> list[Item]:
        """A seeded order in which every prefix holds the classes in their true proportions."""
        by_class: defaultdict[Label, list[Item]] = defaultdict(list)
        for item in sorted(self.items, key=lambda item: keyed_seed(seed, "image", item.id)):
            by_class[item.label].append(item)
        turn: dict[str, float] = {}
        for members in by_class.values():
            offset = keyed_seed(seed, "class", members[0].id) / 2**63
            turn |= {item.id: (rank + offset) / len(members) for rank, item in enumerate(members)}
        return sorted(self.items, key=lambda item: turn[item.id])


@dataclass(kw_only=True)
class FileSource(Source):
    threadsafe: ClassVar[bool] = True

    def read(self, item: Item) -> tuple[Image.Image, str]:
        if (file := Path(str(item.place))).stat().st_size > WHOLE_BYTES:
            with file.open("rb") as stream:
                return view(stream, self.depth), self.digest(item)
        content = file.read_bytes()
        return view(content, self.depth), hashlib.sha256(content).hexdigest()

    def digest(self, item: Item) -> str:
        with Path(str(item.place)).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
