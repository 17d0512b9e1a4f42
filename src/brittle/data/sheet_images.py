"""Finds the files of a sheet whose ids lack a suffix, or the folder that holds them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import split_of
from brittle.data.folders import is_hidden, is_image

PROBES = 20  # rows that are looked for in each folder


def find_images(sheet: Path, ids: Sequence[str], split: str | None) -> list[Path]:
    """The file of each id. One that isn't found keeps its name, and is reported as unreadable."""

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
        if len(files := by_stem(path.parent).get(path.name, [path])) > 1:
            names = " or ".join(sorted(file.name for file in files))
            raise BrittleError(f"In {sheet}, {path.name!r} may be {names}. Write its suffix.")
        return files[0]

    def holds(folder: Path, probes: Sequence[str]) -> bool:
        return any(find(folder / name).is_file() for name in probes)

    folder = sheet.parent
    if split is not None:
        if not (folder := folder / split).is_dir():
            raise BrittleError(
                f"--split names the folder of a sheet's images, but {folder} is none."
            )
    elif not holds(folder, ids):
        probes = ids[:: -(-len(ids) // PROBES)]
        folder = _one(sheet, [below for below in _below(folder) if holds(below, probes)])
    return [find(folder / name) for name in ids]


def _below(folder: Path) -> list[Path]:
    """The folders in this one, and in those, as in Kaggle's train/train."""
    children = [child for child in sorted(folder.glob("*/")) if not is_hidden(child.name)]
    return children + [below for child in children for below in sorted(child.glob("*/"))]


def _one(sheet: Path, folders: list[Path]) -> Path:
    """Choose among folders with the same ids: train.csv goes with train/, and never with test/."""
    names = {folder.relative_to(sheet.parent).as_posix(): folder for folder in folders}
    own = split_of(sheet.stem.replace("Labels", " labels"))
    alike = [name for name in names if own and split_of(name) == own]
    alike = alike or [name for name in names if not (own and split_of(name))]
    if names and len(alike) != 1:
        raise BrittleError(
            f"It isn't plain which folder holds the images of {sheet}. "
            f"Pick with --split: {some_of(list(names))}."
        )
    return names[alike[0]] if names else sheet.parent
