"""A table of image files and their labels, from a label sheet or a DataFrame."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from brittle.core.errors import BrittleError
from brittle.core.paths import below_shared_folder
from brittle.data.choices import ALL, LABEL_NAMES, Choices
from brittle.data.columns import further_columns
from brittle.data.folders import is_image
from brittle.data.sheet_images import find_images
from brittle.data.sheet_text import plain_cell
from brittle.data.source import FileSource, Item
from brittle.data.spelling import one_spelling
from brittle.data.splits import split_columns, split_of, words

if TYPE_CHECKING:
    from pandas import DataFrame, Series

IMAGE_HEADING = re.compile(r"(image|img|file)?[ _-]?(id|name|file|filename|path)?|fname|id_code")
LABEL_WORDS = {*LABEL_NAMES, "classes", "truth", "gt", "diagnosis", "grade", "level", "digit"}
LABEL_WORDS |= {"species", "breed", "has", "is"}
LABEL_HEADING = re.compile(r"(true |gt )?(label|class|category|target)( (id|idx|index|name))?")
MODEL_OUTPUT = re.compile(r"score|pred|prob|conf|logit")
NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?")


class Row(NamedTuple):
    place: object  # its line in a sheet, or its index in a DataFrame
    image: str
    label: str | None


def open_table(
    name: str, folder: Path, table: "DataFrame", choices: Choices, kind: str = "label sheet"
) -> FileSource:
    """Open a table of text, whose paths start from the folder and whose index names its rows."""
    choices.allow(name, "split", "image_column", "label_column")
    if table.empty:
        raise BrittleError(f"{name} has a header but lists no images.")
    image = _image_column(name, table, choices)
    label = label_column(name, table.drop(columns=image), choices)
    listed = rows_of(name, table, image, label)
    own_split = split_of(Path(name).stem)  # test.csv may well list files from train/ and val/
    paths = [] if own_split else [row.image for row in listed]
    picked, notes = choices.rows(name, table.drop(columns=[image, label or image]), paths)
    rows = listed if picked is None else [listed[row] for row in picked]
    unit = str(table.index.name)
    check_rows(name, unit, rows)

    ids = [row.image for row in rows]
    if picked is None:
        given = None if choices.split == ALL else choices.split
        files = find_images(name, folder, ids, own_split, given)
    else:
        splits = split_columns(table.iloc[picked].drop(columns=[image, label or image]))
        part = next(filter(None, (split_of(column.iloc[0]) for column in splits)), "")
        files = find_images(name, folder, ids, own_split or part, by_column=True)
    if (image, label) != ("image", "label") and not any(file.is_file() for file in files):
        raise BrittleError(
            f"No image of {name}, such as {ids[0]!r}, is in {folder.absolute()} or a folder there. "
            f"If {image!r} is the wrong column, it needs a header row with the columns 'image' "
            "and 'label', or their own names as --image-column and --label-column."
        )
    found = list(zip(rows, files, strict=True))
    check_rows(name, unit, [row._replace(image=os.path.abspath(file)) for row, file in found])
    if notes and not any(map(split_of, files[0].parts[len(folder.parts) : -1])):
        held = set(ids)  # an image that is also a training row is not held out
        check_rows(name, unit, [row._replace(label=None) for row in listed if row.image in held])
    every = [row.image for row in listed]
    short = dict(
        zip(every, below_shared_folder(every, folder if folder.name else None), strict=True)
    )
    items = [Item(short[row.image], row.label, str(file)) for row, file in found]
    classes = tuple(sorted({row.label for row in listed if row.label}))  # a split may lack one
    source = FileSource(name=name, kind=kind, items=items, classes=classes, notes=notes)
    source.other_splits = {short[image] for image in set(every).difference(ids)}
    others = table.drop(columns=[image, label or image])
    source.columns = further_columns(others, [item.id for item in items], picked)
    source.label_column = label or ""
    return source


def headings(cells: Sequence[str]) -> list[str]:
    """Leave out the heading of an index that pandas saved."""
    return [cell for cell in cells if cell and not cell.startswith("unnamed: ")]


def _image_column(name: str, table: "DataFrame", choices: Choices) -> str:
    columns = list(dict.fromkeys(headings(table.columns)))
    if choices.image_column or "image" in columns:
        return choices.image(name, columns)
    files = [key for key, cell in table.iloc[0].items() if key in columns and is_image(Path(cell))]
    headed = [key for key in columns if IMAGE_HEADING.fullmatch(key)]
    found = [key for key in headed if key in files]
    found = found or [key for key in headed if key not in ("id", "name")]
    found = found or [key for key in headed if key == "id"] or files or headed
    return choices.image(name, found or columns)


def label_column(name: str, table: "DataFrame", choices: Choices) -> str | None:
    """The column with a usual heading, or else the only one that can be taken for classes."""
    columns = list(dict.fromkeys(headings(table.columns)))
    if choices.label_column or set(columns) & set(LABEL_NAMES):
        return choices.label(name, columns)
    splits = {column.name for column in split_columns(table)}
    columns = [key for key in columns if key not in splits]
    likely = [key for key in columns if not IMAGE_HEADING.fullmatch(key) or key == "name"]
    likely = [key for key in likely if key != "name"] or likely
    likely = [key for key in likely if LABEL_HEADING.fullmatch(" ".join(words(key)))] or likely
    if len(likely) == 1 and not _holds_classes(likely[0], table[likely].iloc[:, 0]):
        likely = []
    return choices.label(name, columns, likely)


def _holds_classes(heading: str, column: "Series") -> bool:
    """Names are checked against the model's later. Numbers could be anything, such as a score."""
    if MODEL_OUTPUT.search(heading):
        return False
    numbers = all(NUMBER.fullmatch(str(cell)) for cell in column if cell != "")
    return not numbers or bool(LABEL_WORDS & set(words(heading)))


def rows_of(name: str, table: "DataFrame", image: str, label: str | None) -> list[Row]:
    for column in (image, label):
        if list(table.columns).count(column) > 1:
            raise BrittleError(f"{name} has two columns called {column!r}. Keep one.")
    paths = [cell and posixpath.normpath(cell.replace("\\", "/")) for cell in table[image]]
    labels = one_spelling([*map(plain_cell, table[label])]) if label else [None] * len(table)
    return list(map(Row, table.index, paths, labels))


def check_rows(name: str, unit: str, rows: Sequence[Row]) -> None:
    """Refuse an empty cell, and an image that is listed twice."""
    if not rows:
        raise BrittleError(f"{name} has a header but lists no images.")
    first: dict[str, Row] = {}
    for row in rows:
        if "" in (row.image, row.label):
            empty = "label" if row.image else "image"
            raise BrittleError(
                f"{name}, {unit} {row.place}, has no {empty}. Fill it or delete the row."
            )
        if (earlier := first.setdefault(row.image, row)) is not row:
            raise BrittleError(
                f"{name} lists {row.image!r} on {unit}s {earlier.place} and {row.place}. "
                "Keep one, so that it counts once."
            )
