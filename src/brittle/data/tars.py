"""WebDataset tars, whose members share a key up to the first dot of their names."""

import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import Choices
from brittle.data.classes import plain_label
from brittle.data.folders import IMAGE_SUFFIXES, is_hidden, passed_over
from brittle.data.packed import PackedSource, check_bytes, check_count, list_rows, reading

LABEL_BYTES = 2**20  # a larger member is no label
NUMBERS = ("cls", "cls2", "index", "inx", "id")  # the suffixes that webdataset decodes as integers
TEXTS = ("txt", "text", "class", "label")
Span = tuple[int, int]


@dataclass
class Sample:
    images: dict[str, Span] = field(default_factory=dict)  # by suffix
    values: dict[str, Any] = field(default_factory=dict)  # by suffix, or by key in its JSON


@dataclass(kw_only=True)
class TarSource(PackedSource):
    spans: list[list[Span]]  # of each file's images

    def extract(self, shard: int, rows: list[int]) -> Iterator[bytes]:
        with tarfile.open(self.files[shard]) as tar:
            for row in rows:
                start, size = self.spans[shard][row]
                tar.fileobj.seek(start)
                yield tar.fileobj.read(size)


def open_tars(name: str, files: Sequence[Path], choices: Choices) -> TarSource:
    spans, keys, labels, others = [], list[list[str]](), [], list[str]()
    column = None
    for file in files:
        with reading(file, "a tar file"):
            samples = _samples(file, others)
        columns = list(dict.fromkeys(key for sample in samples.values() for key in sample.values))
        if not columns and len(folders := {posixpath.dirname(key) for key in samples}) > 1:
            raise BrittleError(
                f"{file} holds folders of images ({some_of(sorted(folders), 3)}), and no labels as "
                "WebDataset has them. Unpack it, and give the folder."
            )
        standard = "cls" in columns and not choices.label_column
        column = column or ("cls" if standard else choices.label(file, columns))
        spans.append([_image(file, sample, choices) for sample in samples.values()])
        labels += [
            plain_label(sample.values.get(column or ""), name) for sample in samples.values()
        ]
        keys.append(list(samples))
        check_count(name, len(labels))
    if column and all(label is None for label in labels):
        raise BrittleError(f"In {name}, the members {column!r} hold no class numbers or names.")
    ids = [key for own in keys for key in own]
    if len(set(ids)) < len(ids):
        ids = [f"{file.name}/{key}" for file, own in zip(files, keys, strict=True) for key in own]
    counts = [len(own) for own in keys]
    source = TarSource(
        name=name, kind="WebDataset", items=[], files=list(files), counts=counts, spans=spans
    )
    source.notes += passed_over(others)
    list_rows(source, labels, ids)
    return source


def _samples(file: Path, others: list[str]) -> dict[str, Sample]:
    """The samples that have an image, in order. What belongs to none is added to `others`."""
    samples: dict[str, Sample] = {}
    names: dict[str, str] = {}
    with tarfile.open(file) as tar:
        for member in tar:
            folder, base = posixpath.split(path := posixpath.normpath(member.name))
            if member.isdir() or any(is_hidden(part) for part in path.split("/") if part != ".."):
                continue
            stem, _, suffix = base.partition(".")
            if path in names:
                raise BrittleError(f"{file} holds {path} twice. Give each sample its own key.")
            names[path] = key = posixpath.join(folder, stem)
            if member.isreg() and suffix:
                _add(samples.setdefault(key, Sample()), suffix.lower(), member, tar)
        tar.fileobj.seek(tar.offset)  # tarfile takes a cut between two members for the end
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive's end is missing")
    if not (samples := {key: sample for key, sample in samples.items() if sample.images}):
        held = f", only {some_of(list(names), 3)}. Unpack it, and give the folder" if names else ""
        raise BrittleError(f"{file} holds no image files{held}.")
    others += [path for path, key in names.items() if key not in samples]
    return samples


def _add(sample: Sample, suffix: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
    if f".{suffix.rpartition('.')[2]}" in IMAGE_SUFFIXES:
        check_bytes(tar.name, member.name, member.size)
        sample.images[suffix] = member.offset_data, member.size
    elif suffix in (*NUMBERS, *TEXTS, "json") and member.size <= LABEL_BYTES:
        tar.fileobj.seek(member.offset_data)
        content = tar.fileobj.read(member.size)
        if len(content) < member.size:
            raise EOFError(f"it ends inside {member.name}")
        try:
            sample.values = _values(suffix, content) | sample.values
        except ValueError as error:
            raise BrittleError(f"In {tar.name!s}, {member.name} is no label: {error}.") from error
    else:
        sample.values.setdefault(suffix, None)


def _values(suffix: str, content: bytes) -> dict[str, Any]:
    if suffix != "json":
        text = content.decode("utf-8-sig").strip()
        is_number = suffix in NUMBERS and text.removeprefix("-").isdecimal()
        return {suffix: int(text) if is_number else text}
    whole = json.loads(content)
    values = whole if isinstance(whole, dict) else {suffix: whole}
    return {key: value for key, value in values.items() if isinstance(value, int | float | str)}


def _image(file: Path, sample: Sample, choices: Choices) -> Span:
    return sample.images[choices.image(file, list(sample.images))]
