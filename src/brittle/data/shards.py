"""Parquet and tar files, which come alone or as the shards of a split."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import ALL, Choices
from brittle.data.parquet import open_parquet
from brittle.data.source import Source
from brittle.data.splits import split_of
from brittle.data.tars import open_tars

PARQUET, TARS = (".parquet", ".parq"), (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
SHARD = re.compile(r"(.*?)[-_.]?\d+-of-(\d+).*")
SUFFIX = re.compile(r"(\.(snappy|zstd|gzip|gz))?\.(parquet|parq|tgz|tar(\.\w+)?)$", re.IGNORECASE)
UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}.*")  # as Spark and PyArrow add


class Shards(NamedTuple):
    files: list[str]
    choices: Choices  # what is left to pick among their rows
    notes: list[str]


def shard_files(names: Sequence[str]) -> list[str]:
    """The parquet files among these names, or else the tars."""
    parquet, tars = ([n for n in names if n.lower().endswith(kind)] for kind in (PARQUET, TARS))
    return parquet or tars


def pick_shards(name: object, files: Sequence[str], choices: Choices) -> Shards:
    """The files of one split, which must all be there."""
    groups: dict[str, list[str]] = {}
    for file in sorted(files, key=_natural):
        groups.setdefault(_group(PurePosixPath(file)), []).append(file)
    parts, notes = list(groups), list[str]()
    if choices.named(parts) or (len(parts) > 1 and choices.split != ALL):
        part, notes = choices.part(name, parts, or_all=True)
        if len(parts) > 1:  # the files have settled it, whatever their columns say
            choices = replace(choices, split=ALL)
        parts = [part]
    for part in parts:
        _check_whole(name, part, groups[part])
    return Shards([file for part in parts for file in groups[part]], choices, notes)


def open_shards(name: str, folder: Path, shards: Shards) -> Source:
    files, choices, notes = shards
    choices.allow(name, "split", "image_column", "label_column")
    part = _group(PurePosixPath(files[0]))
    source: Source
    if files[0].lower().endswith(PARQUET):
        tables = {folder / file: _partitions(file) for file in files}
        source = open_parquet(name, tables, choices, part)
    else:
        source = open_tars(name, [folder / file for file in files], choices, part)
    source.notes += notes
    return source


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _partitions(file: str) -> dict[str, str]:
    """The columns that a table's folders hold, as in `label=3/part-0.parquet`."""
    pairs = (part.split("=", 1) for part in file.split("/")[:-1] if "=" in part)
    return {key: unquote(value) for key, value in pairs}


def _group(file: PurePosixPath) -> str:
    """A shard's path without its number, and without the folders that partition a table."""
    is_table = file.name.lower().endswith(PARQUET)
    folder = PurePosixPath(*(part for part in file.parent.parts if not (is_table and "=" in part)))
    if shard := SHARD.fullmatch(file.name):
        return str(folder / shard[1])
    stem = UUID.sub("", SUFFIX.sub("", file.name))
    return str(folder / re.sub(r"[-_.\d]+$" if split_of(stem) else r"[-_.]*(\d+|$)", "", stem))


def _check_whole(name: object, part: str, files: Sequence[str]) -> None:
    missing = ""
    if shard := SHARD.fullmatch(PurePosixPath(files[0]).name):
        folders = {PurePosixPath(file).parent for file in files}
        if len(files) > (count := int(shard[2]) * len(folders)):
            raise BrittleError(
                f"{part} has {len(files)} shards, though their names count {count}. Remove any "
                "that are left from an earlier version."
            )
        if len(files) < count:
            missing = f"has only {len(files)} of the {count} shards of {part}"
    elif gaps := _gaps(files):
        missing = f"lacks {some_of(gaps, 3)}"
    if missing:
        raise BrittleError(
            f"{name} {missing}, so classes may be missing. Fetch the rest, or give one file as "
            "--data to measure on that alone."
        )


def _gaps(files: Sequence[str]) -> list[str]:
    """The first file of each gap in a series such as 0000.tar, 0001.tar, 0003.tar."""
    series: dict[tuple[str, int, str], list[int]] = {}
    for file in files:
        if found := re.fullmatch(r"([^=]*?)(0\d+)(\.[a-z.]+)", file):
            start, number, end = found.groups()
            if not start[-1:].isdecimal():
                series.setdefault((start, len(number), end), []).append(int(number))
    return [
        f"{start}{number + 1:0{width}}{end}"
        for (start, width, end), numbers in series.items()
        for number, following in pairwise(numbers)
        if following > number + 1
    ]
