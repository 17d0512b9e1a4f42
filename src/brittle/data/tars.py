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
from brittle.data.packed import PackedSource, check_bytes, check_count, list_split, reading
from brittle.data.splits import is_split_heading

LABEL_BYTES = 2**20  # a larger member is no label
NUMBERS = ("cls", "cls2", "index", "inx", "id")  # the suffixes that webdataset decodes as integers
LABELS = (*NUMBERS, "txt", "text", "class", "label", "json")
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


def open_tars(name: str, files: Sequence[Path], choices: Choices, part: str) -> TarSource:
    spans, keys, labels, others = [], list[list[str]](), [], list[str]()
    column, values = None, list[dict[str, Any]]()
    for file in files:
        with reading(file, "a tar file"):
            samples = _samples(file, others)
        columns = list(dict.fromkeys(key for sample in samples.values() for key in sample.values))
        if not columns and len(folders := {posixpath.dirname(key) for key in samples}) > 1:
            raise BrittleError(
                f"{file} holds folders of images ({some_of(sorted(folders), 3)}), and no labels as "
                "WebDataset has them. Unpack it, and give the folder."
            )
        if not choices.label_column:
            columns = [key for key in columns if not is_split_heading(key)]
        standard = "cls" in columns and not choices.label_column
        column = column or ("cls" if standard else choices.label(file, columns))
        spans.append([_image(file, sample, choices) for sample in samples.values()])
        labels += [plain_label(s.values.pop(column or "", None), name) for s in samples.values()]
        values += [sample.values for sample in samples.values()]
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
    list_split(source, labels, values, choices, ids, part)
    return source


def _samples(file: Path, others: list[str]) -> dict[str, Sample]:
    """The samples that have an image, in order. What belongs to none is added to `others`."""
    members = _members(file)
    images = {_stem(path) for path, held in members.items() if isinstance(held, tuple)}
    labels = {_stem(path) for path, held in members.items() if isinstance(held, bytes)}
    # A key may hold dots, as in scan.01.png and scan.01.cls, if every label so finds its image.
    keyed = {_key(stem) for stem in images}
    labels = {stem for stem in labels if _key(stem) in keyed}
    dotted = labels <= images and any(_key(stem) != stem for stem in labels)
    samples: dict[str, Sample] = {}
    keys = {}
    for path, held in members.items():
        keys[path] = _stem(path) if dotted else _key(path)
        suffix = path[len(keys[path]) + 1 :].lower()
        sample = samples.setdefault(keys[path], Sample())
        if isinstance(held, tuple):
            sample.images[suffix] = held
        elif held is not None and suffix in LABELS:
            try:
                sample.values = _values(suffix, held) | sample.values
            except ValueError as error:
                raise BrittleError(f"In {file}, {path} is no label: {error}.") from error
        elif suffix:
            sample.values.setdefault(suffix, None)
    if not (samples := {key: sample for key, sample in samples.items() if sample.images}):
        only = f", only {some_of(list(keys), 3)}. Unpack it, and give the folder" if keys else ""
        raise BrittleError(f"{file} holds no image files{only}.")
    others += [path for path, key in keys.items() if key not in samples]
    return samples


def _key(path: str) -> str:
    folder, base = posixpath.split(path)
    return posixpath.join(folder, base.partition(".")[0])


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]


def _members(file: Path) -> dict[str, Span | bytes | None]:
    """Where each image lies, and what each member holds that may be a label."""
    members: dict[str, Span | bytes | None] = {}
    with tarfile.open(file) as tar:
        for member in tar:
            path = posixpath.normpath(member.name)
            if member.isdir() or any(is_hidden(part) for part in path.split("/") if part != ".."):
                continue
            if path in members:
                raise BrittleError(f"{file} holds {path} twice. Give each sample its own key.")
            members[path] = _held(member, tar) if member.isreg() else None
        tar.fileobj.seek(tar.offset)  # tarfile takes a cut between two members for the end
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("the archive's end is missing")
    return members


def _held(member: tarfile.TarInfo, tar: tarfile.TarFile) -> Span | bytes | None:
    suffix = posixpath.splitext(member.name)[1].lower()
    if suffix in IMAGE_SUFFIXES:
        check_bytes(tar.name, member.name, member.size)
        return member.offset_data, member.size
    if suffix[1:] not in LABELS or member.size > LABEL_BYTES:
        return None
    tar.fileobj.seek(member.offset_data)
    if len(content := tar.fileobj.read(member.size)) < member.size:
        raise EOFError(f"it ends inside {member.name}")
    return content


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
