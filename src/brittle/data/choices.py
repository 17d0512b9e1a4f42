"""Which part of published data to read, and what to say when that is not plain."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import PurePosixPath
from typing import Any, Self

from brittle.core.errors import BrittleError, some_of

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "data", "pixel_values")
LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "cls", "category")
NO_LABELS = "none"
SPLITS = {
    "train": "train", "training": "train",
    "validation": "validation", "valid": "validation", "val": "validation",
    "test": "test", "testing": "test", "t10k": "test",
}  # fmt: skip
SHARD = re.compile(r"(.*?)[-_.]?\d+-of-(\d+).*")


@dataclass(frozen=True)
class Choices:
    split: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    data_layout: str | None = None

    @classmethod
    def of(cls, settings: Any) -> Self:
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})

    def allow(self, name: object, *used: str) -> None:
        """Refuse a setting that this data has no use for, so that it is never ignored."""
        for key, value in vars(self).items():
            if value is not None and key not in used:
                raise BrittleError(f"--{key.replace('_', '-')} doesn't apply to {name}.")

    def image(self, name: object, columns: Sequence[str]) -> str:
        """Pick among the columns that can hold images."""
        own = [column for column in columns if column.casefold() == "image"]
        usual = [column for column in columns if column.casefold() in IMAGE_NAMES]
        return _pick(name, "image", self.image_column, columns, own or usual or columns)

    def label(self, name: object, columns: Sequence[str], likely: Sequence[str] = ()) -> str | None:
        """Pick among the columns that can hold labels; `likely` ones serve if no name is usual."""
        if self.label_column == NO_LABELS or not (columns or self.label_column):
            return None
        own = [column for column in columns if column.casefold() == "label"]
        usual = [column for column in columns if column.casefold() in LABEL_NAMES]
        return _pick(name, "label", self.label_column, columns, own or usual or likely)

    def part(self, name: object, parts: Sequence[str]) -> tuple[str, list[str]]:
        """Pick a split, and note it if the data's only held-out one was taken unasked."""
        if self.split is not None:
            found = [self.split] if self.split in parts else []
            found = found or [part for part in parts if _words(self.split) <= _words(part)]
        else:
            trained = [part for part in parts if split_of(part) == "train"]
            found = [part for part in parts if part not in trained] or trained
        if len(found) != 1 or (self.split is None and len(parts) > 1 and not split_of(found[0])):
            problem = "several splits" if found else f"no split {self.split!r}"
            raise BrittleError(
                f"{name} has {problem}. Pick one with --split: {some_of(list(parts), 30)}."
            )
        others = [part for part in parts if part != found[0]]
        note = f"The split {found[0]} was read, and not {some_of(others)}. --split picks another."
        return found[0], [note] if others and self.split is None else []

    def shards(self, name: object, files: Sequence[str]) -> tuple[list[str], list[str]]:
        """The files of one split, with any notes."""
        groups: dict[str, list[str]] = {}
        for file in sorted(files, key=_natural):
            groups.setdefault(_group(PurePosixPath(file)), []).append(file)
        part, notes = self.part(name, list(groups))
        return groups[part], [*notes, *_missing_shards(groups, part), *_joined(groups[part])]


def split_of(name: str) -> str:
    """`train`, `validation` or `test` if the name says so, or nothing."""
    words = re.findall(r"t10k|[a-z]+", name.casefold())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), "")


def _pick(
    name: object, what: str, given: str | None, columns: Sequence[str], likely: Sequence[str]
) -> str:
    if given is not None:
        likely = [column for column in columns if column.casefold() == given.casefold()]
    if len(likely) == 1:
        return likely[0]
    problem = f"has no {what} column {given!r}" if given else f"doesn't say which are its {what}s"
    choices = [*columns, f"or {NO_LABELS}"] if what == "label" else columns
    raise BrittleError(f"{name} {problem}. Pick with --{what}-column: {some_of(choices, 30)}.")


def _words(name: str) -> set[str]:
    return {SPLITS.get(word, word) for word in re.findall(r"[^\W_]+", name.casefold())}


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _group(file: PurePosixPath) -> str:
    """A shard's name without its number, or its folder if the name tells of no split."""
    stem = file.name.partition(".")[0]
    if shard := SHARD.fullmatch(file.name):
        return str(file.parent / shard[1])
    return str(file.parent / re.sub(r"[-_]?\d+$", "", stem) if split_of(stem) else file.parent)


def _joined(files: Sequence[str]) -> list[str]:
    """Name the files of a split if they differ by more than a number, as separate sets would."""
    if len({re.sub(r"\d+", "", file) for file in files}) < 2 or all(map(SHARD.fullmatch, files)):
        return []
    return [
        f"The files {some_of(files, 4)} were read as one set. If they aren't, give one of them."
    ]


def _missing_shards(groups: Mapping[str, list[str]], part: str) -> list[str]:
    shard, count = SHARD.fullmatch(groups[part][0]), len(groups[part])
    if shard and count > int(shard[2]):
        raise BrittleError(
            f"{part} has {count} shards, though their names count {int(shard[2])}. Remove any that "
            "are left from an earlier version."
        )
    if shard and count < int(shard[2]):
        return [f"Only {count} of {int(shard[2])} shards are there, so classes may be missing."]
    return []
