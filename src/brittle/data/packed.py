"""What the formats that hold many images in one file have in common."""

import hashlib
import pickle
import tarfile
import tempfile
import threading
import weakref
import zipfile
import zlib
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import pyarrow as pa
from PIL import Image

from brittle.core import limits
from brittle.core.errors import BrittleError, gist
from brittle.data.choices import ALL, Choices
from brittle.data.columns import further_columns
from brittle.data.pixels import view
from brittle.data.source import Item, Label, Source
from brittle.data.spelling import one_spelling
from brittle.data.splits import split_of

DAMAGE = (
    OSError, EOFError, ValueError, pa.ArrowException, pickle.UnpicklingError, tarfile.TarError,
    zipfile.BadZipFile, zlib.error,
)  # fmt: skip
LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(file: Path, kind: str, *also: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint about a file into a message that names the file."""
    try:
        with file.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
        if not start:
            raise BrittleError(f"{file} is empty. Download or save it again.")
        if start == LFS_POINTER:
            raise BrittleError(f"{file} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
        yield
    except (*DAMAGE, *also) as error:
        if cause := getattr(error, "strerror", None):
            hint = " Its images are unpacked in TMPDIR." if "space" in cause else ""
            raise BrittleError(f"Can't read {file}: {cause}.{hint}") from error
        raise BrittleError(
            f"{file} is cut off, damaged or not {kind}. Download or save it again. ({gist(error)})"
        ) from error


def check_count(name: object, count: int) -> None:
    if not count:
        raise BrittleError(f"{name} holds no images.")
    if count > limits.ROWS:
        raise BrittleError(f"{name} has {count:,} rows, more than the limit of {limits.ROWS:,}.")


def check_bytes(name: object, what: str, size: float) -> None:
    if size > limits.PACKED_IMAGE_MB * 10**6:
        raise BrittleError(
            f"In {name}, {what} is larger than the limit of {limits.PACKED_IMAGE_MB} MB."
        )


def scratch_file(owner: object) -> IO[bytes]:
    """A temporary file without a name, which lasts as long as its owner."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


def list_rows(
    source: Source,
    labels: Sequence[Label],
    ids: Sequence[str] = (),
    rows: Sequence[int] | None = None,
) -> None:
    """Give the source an item for each row, less those without a label if others have one."""
    check_count(source.name, len(labels))
    if set(labels) == {-1, 1}:
        raise BrittleError(
            f"The labels of {source.name} are -1 and 1, but -1 marks a row without a label. "
            "Number the classes from 0, as the model's outputs are."
        )
    labels = labels if source.classes else one_spelling(labels)
    items = [
        Item(ids[row] if ids else str(row), None if labels[row] == -1 else labels[row], row)
        for row in (range(len(labels)) if rows is None else rows)
    ]
    source.items = [item for item in items if item.label is not None] or items
    if left_out := len(items) - len(source.items):
        source.notes.append(f"Rows without a label were left out: {left_out} of {len(items)}.")
    names = {label for label in labels if isinstance(label, str)}  # a split may lack a class
    source.classes = source.classes or tuple(sorted(names))


def list_split(
    source: Source,
    labels: Sequence[Label],
    table: Any,
    choices: Choices,
    ids: Sequence[str] = (),
    part: str = "",
) -> None:
    """List the rows of one split, by the table's columns. `part` names all the rows together."""
    rows, notes = choices.rows(source.name, table, ids)
    if rows is None and choices.split not in (None, ALL) and not choices.named([part]):
        only = f", which has only the split {part}" if split_of(part) else ""
        raise BrittleError(f"--split doesn't apply to {source.name}{only}.")
    source.notes += notes
    list_rows(source, labels, ids, rows)
    picked = range(len(labels)) if rows is None else rows
    source.columns = further_columns(table, [ids[row] if ids else str(row) for row in picked], rows)
    if rows is not None:
        others = set(range(len(labels))).difference(rows)
        source.other_splits = {ids[row] if ids else str(row) for row in others}


@dataclass(kw_only=True)
class PackedSource(Source):
    """Image files inside larger files, of which one pass copies out those that a run needs."""

    threadsafe: ClassVar[bool] = True
    files: list[Path]
    counts: list[int]  # of each file's rows

    def __post_init__(self) -> None:
        self._copies, self._lock = scratch_file(self), threading.RLock()
        self._spans: dict[int, tuple[int, int]] = {}
        self._starts = np.array([0, *accumulate(self.counts)])

    @abstractmethod
    def extract(self, shard: int, rows: list[int]) -> Iterator[bytes]:
        """The content of these rows of one file, which are in rising order."""

    def fetch(self, items: Sequence[Item]) -> None:
        with self._lock:
            wanted = defaultdict(list)
            for place in sorted({int(item.place) for item in items} - self._spans.keys()):
                wanted[self._shard(place)].append(place)
            for shard, places in wanted.items():
                rows = [place - int(self._starts[shard]) for place in places]
                with reading(self.files[shard], f"a {self.kind} file"):
                    for place, content in zip(places, self.extract(shard, rows), strict=True):
                        check_bytes(self.files[shard], "an image", len(content))
                        self._spans[place] = self._copies.seek(0, 2), self._copies.write(content)
                    self._copies.flush()

    def read(self, item: Item) -> tuple[Image.Image, str]:
        content = self._content(item)
        try:
            return view(content, self.depth), hashlib.sha256(content).hexdigest()
        except (OSError, ValueError) as error:
            raise ValueError(f"{error} (in {self.files[self._shard(int(item.place))]})") from error

    def digest(self, item: Item) -> str:
        return hashlib.sha256(self._content(item)).hexdigest()

    def _shard(self, place: int) -> int:
        return int(self._starts.searchsorted(place, "right")) - 1

    def _content(self, item: Item) -> bytes:
        with self._lock:
            if item.place not in self._spans:
                self.fetch([item])
            start, size = self._spans[int(item.place)]
            self._copies.seek(start)
            return self._copies.read(size)
