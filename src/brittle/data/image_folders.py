"""Opens a user's folder of images, unless its files show that it means something else."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from brittle.core import limits
from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import ALL, NO_LABELS, Choices
from brittle.data.folders import is_image, open_folder
from brittle.data.sheets import open_sheet
from brittle.data.source import FileSource, Source
from brittle.data.splits import are_splits

BY_FOLDER = "folder"
SHEETS = (".csv", ".tsv")
OTHER_TEXT = (".txt", ".json", ".jsonl")
WORKBOOKS = (".xlsx", ".xls", ".ods")


def open_image_folder(folder: Path, files: list[Path], choices: Choices) -> FileSource:
    if choices.label_column not in (None, NO_LABELS, BY_FOLDER):
        raise BrittleError(
            f"{folder} is a folder of images, so --label-column can only be {BY_FOLDER} or "
            f"{NO_LABELS}. To read a column of a label sheet, give the sheet as --data."
        )
    choices.allow(folder, "split", "label_column")
    source = open_folder(folder, files)
    if not choices.label_column:
        _check_classes(folder, files, source.classes)
        check_sheets(folder, files, source)
    # Each class may have its own train/ and test/.
    inside = [item.id.partition("/")[2] for item in source.items]
    rows, notes = choices.rows(folder, {}, inside)
    if rows is not None:
        listed = {item.id for item in source.items}
        source.items, source.notes = [source.items[row] for row in rows], notes + source.notes
        source.other_splits = listed.difference(item.id for item in source.items)
    elif choices.split != ALL:
        choices.allow(folder, "label_column")
    if choices.label_column == NO_LABELS:
        source.items = [replace(item, label=None) for item in source.items]
        source.kind, source.classes = "folder", ()
    return source


def _check_classes(folder: Path, files: list[Path], names: tuple[str, ...]) -> None:
    if are_splits(names) or "images" in map(str.casefold, names):
        sheets = [str(sheet) for sheet in islice(_listing_files(folder, files, False), 3)]
        listed = f" If {' or '.join(sheets)} has the labels, give it as --data." if sheets else ""
        raise BrittleError(
            f"The folders in {folder} look like parts of a dataset, and not like classes.{listed} "
            f"Pick a part with --split: {some_of(names)}. If they are classes, pass "
            f"--label-column {BY_FOLDER}."
        )


def check_sheets(folder: Path, files: list[Path], source: Source) -> None:
    """Refuse to pass over a file that may have other labels or splits than the folders give."""
    way = f"{NO_LABELS} to go without labels"
    if source.labelled:
        way = f"{BY_FOLDER} to take the folders for the classes"
    for sheet in _listing_files(folder, files, source.labelled):
        if not (source.labelled and _agrees(sheet, source)):
            form = "" if sheet.suffix.lower() in (*SHEETS, ".txt") else ", saved as a CSV file,"
            raise BrittleError(
                f"{sheet} may hold the labels of the images in {source.name}. Give it{form} as "
                f"--data, or pass --label-column {way}."
            )


def _listing_files(folder: Path, files: list[Path], has_classes: bool) -> Iterator[Path]:
    """The files that list the images. Beside class folders, a text file is rather of credits."""
    images = [file for file in files if is_image(file)]
    names, stems = {file.name for file in images}, {file.stem for file in images}
    for file in files:
        suffix = file.suffix.lower()
        if has_classes and (len(file.parts) > 1 or suffix not in SHEETS):
            continue
        if suffix in WORKBOOKS:
            yield folder / file
        elif suffix in (*SHEETS, *OTHER_TEXT) and file.stem not in stems:
            with (folder / file).open(encoding="utf-8-sig", errors="replace") as stream:
                text = stream.read(limits.SHEET_MB * 10**6)
            cells = {*re.split(r"""[\s,;|"'/\\]""", text), *re.split(r'[\n\t,;|"/\\]', text)}
            # A few numbers match by chance, where the images are named by numbers.
            if cells & names or 2 * len(cells & stems) >= min(len(stems), text.count("\n") + 2):
                yield folder / file


def _agrees(sheet: Path, source: Source) -> bool:
    """Whether the sheet has the same files, in the same classes under whatever names."""
    try:
        theirs = {Path(str(item.place)): item.label for item in open_sheet(sheet).items}
    except BrittleError:
        return False
    ours = {Path(str(item.place)): item.label for item in source.items}
    if ours.keys() != theirs.keys():
        return False
    pairs = {(label, theirs[file]) for file, label in ours.items()}
    return len(pairs) == len(set(ours.values())) == len(set(theirs.values()))
