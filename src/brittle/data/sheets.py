"""Label sheets: our own `image,label`, Kaggle's, and those of NeurIPS-2017 and ImageNet."""

from functools import partial
from itertools import islice
from pathlib import Path

from brittle.core.errors import BrittleError
from brittle.core.imagenet import synsets
from brittle.data.choices import LABEL_NAMES, Choices
from brittle.data.folders import is_image
from brittle.data.sheet_text import Header, HeaderTest, find_header, read_table, read_text, records
from brittle.data.source import FileSource, Item
from brittle.data.tables import IMAGE_HEADING, Row, check_rows, headings, open_table, rows_of

OWN_COLUMNS = ("image", "label")
NEURIPS_COLUMNS = ("imageid", "truelabel")
KAGGLE_COLUMNS = ("imageid", "predictionstring")
KAGGLE_SHEET, KAGGLE_IMAGES = "LOC_val_solution.csv", Path("ILSVRC/Data/CLS-LOC/val")
TINY_SHEET = "val_annotations.txt"  # Tiny ImageNet's: a file, a synset and a box, with no header


def open_sheet(sheet: Path, choices: Choices | None = None) -> FileSource:
    choices, text = choices or Choices(), read_text(sheet)
    table = read_table(sheet, text, _header(sheet, text, choices))
    for columns, opener in ((NEURIPS_COLUMNS, _neurips), (KAGGLE_COLUMNS, _kaggle)):
        given = choices.image_column or columns[0], choices.label_column or columns[1]
        if set(columns) <= set(table) and tuple(map(str.casefold, given)) == columns:
            choices.allow(sheet, "image_column", "label_column")
            check_rows(str(sheet), "line", rows := rows_of(str(sheet), table, *columns))
            return opener(sheet, rows)
    return open_table(str(sheet), sheet.parent, table, choices)


def is_neurips_sheet(sheet: Path) -> bool:
    try:
        return bool(find_header(sheet, read_text(sheet), [partial(_has, NEURIPS_COLUMNS)]))
    except BrittleError:
        return False


def _neurips(sheet: Path, rows: list[Row]) -> FileSource:
    folder = sheet.parent / "images" if (sheet.parent / "images").is_dir() else sheet.parent
    items = []
    for row in rows:
        if not (label := str(row.label)).isdecimal() or not 1 <= int(label) <= 1000:
            raise BrittleError(
                f"{sheet}, line {row.place}: TrueLabel is {label!r}, but counts from 1 to 1000."
            )
        synset = synsets()[int(label) - 1]
        items.append(Item(row.image, synset, str(folder / f"{row.image}.png")))
    classes = tuple(synsets())
    return FileSource(name=str(sheet), kind="NeurIPS-2017", items=items, classes=classes, crop=1.0)


def kaggle_sheet(folder: Path) -> Path | None:
    """ImageNet's labels, if the folder is Kaggle's download or the images inside it."""
    if (folder / KAGGLE_SHEET).is_file():
        return folder / KAGGLE_SHEET
    above = (parent / KAGGLE_SHEET for parent in folder.resolve().parents)
    return next((s for s in above if s.is_file() and _kaggle_images(s).samefile(folder)), None)


def _kaggle_images(sheet: Path) -> Path:
    folders = (sheet.parent / KAGGLE_IMAGES, sheet.parent / "val")
    return next((folder for folder in folders if folder.is_dir()), sheet.parent)


def _kaggle(sheet: Path, rows: list[Row]) -> FileSource:
    """Read Kaggle's sheet, whose labels are a synset and boxes. Images may be in synset folders."""
    folder, items = _kaggle_images(sheet), []
    sorted_in = (folder / str(rows[0].label).split()[0]).is_dir()
    for row in rows:
        synset, name = str(row.label).split()[0], f"{row.image}.JPEG"
        items.append(Item(name, synset, str(folder / (synset if sorted_in else "") / name)))
    return FileSource(name=str(sheet), kind="ImageNet", items=items, classes=tuple(synsets()))


def _header(sheet: Path, text: str, choices: Choices) -> Header:
    known = [partial(_has, columns) for columns in (NEURIPS_COLUMNS, KAGGLE_COLUMNS, OWN_COLUMNS)]
    tests: list[HeaderTest] = [*known, _names_images, _is_above_images, partial(_has, ("name",))]
    if choices.image_column:
        tests = [partial(_has, (choices.image_column.casefold(),))]
    if header := find_header(sheet, text, tests):
        return header
    for delimiter in ",;\t| ":  # a list of files and labels may have no header
        for _, _, cells in islice(records(sheet, text, delimiter), 1):
            if is_image(Path(cells[0])) and len(cells) == (6 if sheet.name == TINY_SHEET else 2):
                return Header([*OWN_COLUMNS, *[""] * len(cells[2:])], delimiter, 0)
    start = text.lstrip().partition("\n")[0][:80]
    raise BrittleError(
        f"{sheet} needs a header row with the columns 'image' and 'label', or their own names as "
        f"--image-column and --label-column. It starts with {start!r}."
    )


def _may_head(cells: list[str]) -> bool:
    return len(headings(cells)) > 1 and not any(is_image(Path(cell)) for cell in cells)


def _has(columns: tuple[str, ...], cells: list[str], _below: list[str]) -> bool:
    return _may_head(cells) and set(columns) <= set(cells)


def _names_images(cells: list[str], _below: list[str]) -> bool:
    named = (IMAGE_HEADING.fullmatch(cell) for cell in headings(cells) if cell != "name")
    return _may_head(cells) and any(named)


def _is_above_images(cells: list[str], below: list[str]) -> bool:
    usual = not {"name", *LABEL_NAMES}.isdisjoint(cells)
    return _may_head(cells) and usual and any(is_image(Path(cell)) for cell in below)
