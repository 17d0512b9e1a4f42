"""Finds the files of a sheet whose ids lack a suffix, or the folder that holds them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from brittle.core.errors import BrittleError, some_of
from brittle.data.folders import is_hidden, is_image
from brittle.data.sheet_text import plain_cell
from brittle.data.splits import split_of

PROBES = 20  # rows that are looked for in each folder


def find_images(
    sheet: str,
    folder: Path,
    ids: Sequence[str],
    split: str,
    given: str | None = None,
    by_column: bool = False,
) -> list[Path]:
    """The file of each id. One that isn't found keeps its name, and is reported as unreadable.

    The rows' `split` chooses among folders with the same ids, unless the folder is `given`.
    """

    @cache
    def by_stem(folder: Path) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in folder.glob("*"):
            if is_image(file):
                files[file.stem].append(file)
        return files

    def find(path: Path) -> Path:
        if is_image(path) or path.is_file():
            return path
        stems = by_stem(path.parent)
        if len(files := stems.get(path.name) or stems.get(plain_cell(path.name), [path])) > 1:
            names = " or ".join(sorted(file.name for file in files))
            raise BrittleError(f"In {sheet}, {path.name!r} may be {names}. Write its suffix.")
        return files[0]

    def holds(folder: Path, probes: Sequence[str]) -> bool:
        return any(find(folder / name).is_file() for name in probes)

    if given is not None:
        if not (folder := folder / given).is_dir():
            raise BrittleError(
                f"{sheet} has no column of splits, so --split names the folder of its images. "
                f"But {folder} is none."
            )
    elif not holds(folder, ids):
        probes = ids[:: -(-len(ids) // PROBES)]
        found = [below for below in _below(folder) if holds(below, probes)]
        names = [below.relative_to(folder).as_posix() for below in found]
        folder /= _one(sheet, names, split, by_column) if names else ""
    return [find(folder / name) for name in ids]


def _below(folder: Path) -> list[Path]:
    """The folders in this one, and in those, as in Kaggle's train/train."""
    children = [child for child in sorted(folder.glob("*/")) if not is_hidden(child.name)]
    return children + [below for child in children for below in sorted(child.glob("*/"))]


def _one(sheet: str, folders: list[str], split: str, by_column: bool) -> str:
    """Choose among folders with the same ids: train.csv goes with train/, and never with test/."""
    alike = [name for name in folders if split and split_of(name) == split]
    alike = alike or [name for name in folders if not (split and split_of(name))]
    if len(folders) == 1 and (by_column or "train" not in (split, split_of(folders[0]))):
        alike = folders
    if len(alike) != 1:
        fix = "Write one of these before its paths" if by_column else "Pick with --split"
        raise BrittleError(
            f"It isn't plain which folder holds the images of {sheet}. {fix}: {some_of(folders)}."
        )
    return alike[0]
