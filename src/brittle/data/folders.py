"""Opens a folder of class folders, a flat folder without labels, or the built-in sample."""

import os
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from brittle.core.errors import BrittleError, some_of
from brittle.core.naming import FILES_ARE
from brittle.data.source import FileSource, Item

# HEIC and JPEG XL are here so that a photograph Pillow can't read is named, not passed over.
IMAGE_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".jxl",
    ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
}  # fmt: skip
# What archivers, file managers and NAS boxes leave among people's files.
HIDDEN = (
    ".", "__MACOSX", "@eaDir", "@__thumb", "@Recycle", "#recycle", "#snapshot", "$RECYCLE.BIN",
    "Thumbs.db", "desktop.ini",
)  # fmt: skip
PHOTOGRAPHS = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "rocket.jpg")


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def is_image(file: Path) -> bool:
    return file.suffix.lower() in IMAGE_SUFFIXES


def passed_over(names: Sequence[str]) -> list[str]:
    """A note that counts the files which were not taken for images, if there are any."""
    note = f"Passed over as not images by their names, {len(names)} in all."
    return [f"{note}{FILES_ARE}{some_of(names, 4)}."] if names else []


def files_under(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in _walk(folder))


def open_folder(folder: Path, files: list[Path] | None = None) -> FileSource:
    files = files_under(folder) if files is None else files
    paths = [path for path in files if is_image(path)]
    others = [path.as_posix() for path in files if not is_image(path)]
    if not paths:
        held = f", only {some_of(others, 4)}" if others else ""
        raise BrittleError(
            f"{folder} holds no images{held}. "
            "Give the folder that has the image files, or one file that holds the data."
        )
    loose = [path.name for path in paths if len(path.parts) == 1]
    classes = sorted({path.parts[0] for path in paths if len(path.parts) > 1})
    if loose and classes:
        raise BrittleError(
            f"{folder} has class folders ({some_of(classes, 3)}) and also images outside them "
            f"({some_of(loose, 3)}). Move those into a class, or out of the folder."
        )
    items = [
        Item(path.as_posix(), path.parts[0] if classes else None, str(folder / path))
        for path in paths
    ]
    kind = "class folders" if classes else "folder"
    return FileSource(
        name=str(folder), kind=kind, items=items, classes=tuple(classes), notes=passed_over(others)
    )


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise BrittleError(f"Can't list {error.filename}: {error.strerror}.")

    for parent, children, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        if here != folder and "run.json" in files and "images.parquet" in files:
            children.clear()  # a run folder: its figures are no class
            continue
        above = {path.resolve() for path in (here, *here.parents)}  # a link to these would loop
        children[:] = [
            name
            for name in children
            if not is_hidden(name) and (here / name).resolve() not in above
        ]
        yield from (here / name for name in files if not is_hidden(name))


def open_sample() -> FileSource:
    """Open the public-domain and CC0 photographs that scikit-image ships."""
    folder = resources.files("skimage") / "data"
    items = [Item(name, None, str(folder / name)) for name in PHOTOGRAPHS]
    return FileSource(name="scikit-image's sample photographs", kind="sample", items=items)
