"""Arrays on disk, in `.npy`, `.npz` and IDX files, whose rows are read one at a time."""

import gzip
import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from brittle.core import limits
from brittle.core.errors import BrittleError
from brittle.data.packed import reading, scratch_file

IDX_NAME = re.compile(r"(.+)[-.]idx\d-\w+(\.gz)?")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CHUNK_BYTES = 2**20
Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # the shape, Fortran order, and type


@dataclass
class StoredArray:
    file: Path
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int
    inflate: Callable[[], AbstractContextManager[Any]] | None = None  # opens it, if compressed

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> NDArray[Any]:
        # A map that is kept would hold every page that it has touched.
        order: Literal["C", "F"] = "F" if self.fortran else "C"
        file, offset = self._plain
        mapped = np.memmap(file, self.dtype, "r", offset, self.shape, order)
        return np.array(mapped[rows], self.dtype.newbyteorder("="), order="C")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_length(self, length: int) -> None:
        if not self.dtype.hasobject and length < self.offset + self.size:
            raise BrittleError(
                f"{self.file} is cut off: an array of shape {self.shape} needs {self.size:,} "
                f"bytes, and it has {length - self.offset:,}. Download or save it again."
            )

    @cached_property
    def _plain(self) -> tuple[Any, int]:
        """A file that can be mapped, and where the array starts in it."""
        if self.dtype.hasobject:
            raise BrittleError(
                f"{self.file} holds pickled Python objects, which are never loaded. Save the "
                "images as one array of numbers, and the labels as numbers or text."
            )
        if self.inflate is None:
            return self.file, self.offset
        if self.size > limits.UNPACKED_GB * 10**9:
            raise BrittleError(
                f"{self.file} unpacks to more than the limit of {limits.UNPACKED_GB} GB. "
                "Save it uncompressed, which has no such limit."
            )
        copy = scratch_file(self)
        with reading(self.file, "a compressed array"), self.inflate() as stream:
            end = self.offset + self.size
            while copy.tell() <= end and (chunk := stream.read(CHUNK_BYTES)):
                copy.write(chunk)
            copy.flush()
        self.check_length(copy.tell())
        return copy, self.offset


def array_name(file: Path) -> str | None:
    """The name of the array that a `.npy` or IDX file holds, or None for another file."""
    if idx := IDX_NAME.fullmatch(file.name):
        return idx[1]
    return file.stem if file.suffix.lower() == ".npy" else None


def open_array(file: Path) -> StoredArray:
    is_idx = IDX_NAME.fullmatch(file.name)
    inflate = partial(gzip.open, file) if file.suffix == ".gz" else None
    with (
        reading(file, "an IDX file" if is_idx else "a NumPy array"),
        inflate() if inflate else file.open("rb") as stream,
    ):
        header = _idx_header(stream) if is_idx else _npy_header(stream)
        array = StoredArray(file, *header, stream.tell(), inflate)
    if not inflate:
        array.check_length(file.stat().st_size)
    return array


def open_npz(file: Path) -> dict[str, StoredArray]:
    arrays = {}
    with reading(file, "an .npz file", RuntimeError), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as stream:
                    array = StoredArray(file, *_npy_header(stream), stream.tell())
                array.check_length(member.file_size)
                if member.compress_type == zipfile.ZIP_STORED:
                    array.offset += _member_start(file, member)
                    array.check_length(file.stat().st_size)
                else:
                    array.inflate = partial(zipfile.Path(file, member.filename).open, "rb")
                arrays[member.filename.removesuffix(".npy")] = array
    return arrays


class Arrays(Mapping[str, StoredArray]):
    """Arrays by name. A file is opened only when asked for, since it may be some other data's."""

    def __init__(self, held: Mapping[str, StoredArray | Path]) -> None:
        self.held = dict(held)

    def __getitem__(self, key: str) -> StoredArray:
        if isinstance(array := self.held[key], Path):
            array = self.held[key] = open_array(array)
        return array

    def __iter__(self) -> Iterator[str]:
        return iter(self.held)

    def __len__(self) -> int:
        return len(self.held)


def arrays_in(folder: Path, whole_sets: bool = True) -> Arrays:
    """A folder's arrays. One in an `.npz` file goes by the file's name, or else as `file/key`.

    Without `whole_sets`, an `.npz` file that holds images is left out, as its labels are taken.
    """
    held: dict[str, StoredArray | Path] = {}
    for file in sorted((file for file in folder.glob("[!.]*") if file.is_file()), reverse=True):
        if key := array_name(file):
            held[key] = file
        elif file.suffix.lower() == ".npz":
            try:
                members = open_npz(file)
            except BrittleError:
                held[file.stem] = file  # it is refused if it is ever asked for
                continue
            if whole_sets or all(len(array.shape) < 3 for array in members.values()):
                for key, array in members.items():
                    held[f"{file.stem}/{key}" if len(members) > 1 else file.stem] = array
    return Arrays(dict(sorted(held.items())))


def _member_start(file: Path, member: zipfile.ZipInfo) -> int:
    """Skip a zip member's own header, whose 30 bytes end with the lengths of two more fields."""
    with file.open("rb") as stream:
        stream.seek(member.header_offset + 26)
        return member.header_offset + 30 + int(sum(struct.unpack("<HH", stream.read(4))))


def _npy_header(stream: IO[bytes] | gzip.GzipFile) -> Header:
    first = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)


def _idx_header(stream: IO[bytes] | gzip.GzipFile) -> Header:
    zero, other_zero, kind, rank = stream.read(4)
    if zero or other_zero or kind not in IDX_TYPES:
        raise ValueError("it doesn't start as IDX files do")
    shape = np.frombuffer(stream.read(4 * rank), ">u4", rank)
    return tuple(shape.tolist()), False, np.dtype(IDX_TYPES[kind])
