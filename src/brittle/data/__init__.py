"""A source becomes a stream of (id, pixels, label)."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from brittle.core.errors import BrittleError, did_you_mean, some_of
from brittle.core.naming import is_dataset_id
from brittle.data.array_files import array_name
from brittle.data.arrays import open_archive, open_array_file, open_array_folder
from brittle.data.choices import Choices
from brittle.data.cifar import is_cifar, open_cifar
from brittle.data.cifar_c import open_released_arrays, released_arrays
from brittle.data.folders import files_under, is_image, open_sample
from brittle.data.image_folders import check_sheets, open_image_folder
from brittle.data.imagenet_c import open_released, released_folders
from brittle.data.memory import open_memory
from brittle.data.neurips import download_neurips
from brittle.data.shards import PARQUET, SHARD, Shards, open_shards, pick_shards, shard_files
from brittle.data.sheets import TINY_SHEET, is_neurips_sheet, kaggle_sheet, open_sheet
from brittle.data.source import Source
from brittle.data.splits import are_splits

CARD_PICTURES = 10  # a dataset's card may show a few images beside its shards


def open_source(data: Any, choices: Choices | None = None) -> Source:
    choices = choices or Choices()
    if data is None or isinstance(data, Source):
        choices.allow("the built-in images")
        return data or open_sample()
    if hasattr(data, "iloc") and data.ndim == 2:  # a DataFrame; pandas is slow to import
        from brittle.data.frames import open_frame

        return open_frame(data, choices)
    if not isinstance(data, str | os.PathLike):
        return open_memory(data, choices)
    if data == "neurips2017":
        choices.allow(data)
        return download_neurips()
    path = Path(data).expanduser()
    if arrays := released_arrays(path):
        choices.allow(path)
        return open_released_arrays(path, arrays)
    if path.is_file():
        return _open_file(path, choices)
    if path.is_dir():
        return _open_directory(path, choices)
    neighbours = [str(other) for other in path.parent.glob("*")]
    near = did_you_mean(str(path), ["neurips2017", *neighbours])
    if isinstance(data, str) and is_dataset_id(data, Path()):
        from brittle.data.hub import open_hub

        return open_hub(data, choices, near)
    raise BrittleError(
        f"There is no folder or file {str(path)!r}.{near} The data is a folder, a CSV label sheet, "
        "a parquet, array or tar file, a Hugging Face dataset's OWNER/NAME, or neurips2017."
    )


def _open_file(file: Path, choices: Choices) -> Source:
    if shard_files([file.name]):
        return open_shards(str(file), file.parent, Shards([file.name], choices, []))
    if file.suffix.lower() == ".npz":
        return open_archive(file, choices)
    if array_name(file):
        return open_array_file(file, choices)
    if is_cifar(file):
        return open_cifar(str(file), [file], choices)
    if file.suffix.lower() in (".zip", ".7z", ".rar"):
        raise BrittleError(f"{file} is an archive. Unpack it, and give the folder.")
    return open_sheet(file, choices)


def _open_directory(folder: Path, choices: Choices) -> Source:
    if folders := released_folders(folder):
        choices.allow(folder)
        return open_released(folder, folders)
    if sheet := _known_sheet(folder):
        return open_sheet(sheet, choices)
    files = files_under(folder)
    images = sum(map(is_image, files))
    shards = shard_files([file.as_posix() for file in files])
    numbered = any(map(SHARD.fullmatch, shards))
    # Arrays come first, since CIFAR's tar usually lies beside what was unpacked from it.
    tabled = bool(shards) and shards[0].endswith(PARQUET)
    if not (images or tabled) and (arrays := _open_arrays(folder, files, choices, bool(shards))):
        return arrays
    if shards and images <= (CARD_PICTURES if numbered else 0):
        return open_shards(str(folder), folder, pick_shards(folder, shards, choices))
    if part := _subfolder(folder, files, choices):
        source = _open_directory(folder / part, replace(choices, split=None))
        if not (source.labelled or choices.label_column):
            own = [file for file in files if len(file.parts) == 1 or file.is_relative_to(part)]
            check_sheets(folder, own, source)
        return source
    return open_image_folder(folder, files, choices)


def _subfolder(folder: Path, files: list[Path], choices: Choices) -> str | None:
    """The folder that `split` names, by its path or as `val` names `validation`."""
    if choices.split is None or (folder / choices.split).is_dir():
        return choices.split
    inner = sorted({file.parts[0] for file in files if len(file.parts) > 1 and is_image(file)})
    return choices.part(folder, inner)[0] if are_splits(inner) else None


def _known_sheet(folder: Path) -> Path | None:
    if labels := kaggle_sheet(folder):
        return labels
    if (folder / TINY_SHEET).is_file() and [d.name for d in folder.glob("*/")] == ["images"]:
        return folder / TINY_SHEET
    sheets = [sheet for sheet in sorted(folder.glob("*.csv")) if is_neurips_sheet(sheet)]
    if len(sheets) > 1 and folder / "images.csv" not in sheets:
        raise BrittleError(f"{folder} holds several NeurIPS-2017 sheets. Give the path of one.")
    return folder / "images.csv" if len(sheets) > 1 else next(iter(sheets), None)


def _open_arrays(folder: Path, files: list[Path], choices: Choices, tars: bool) -> Source | None:
    """Open the CIFAR batches or array files that lie in one folder, at any depth."""
    batches = [folder / file for file in files if is_cifar(folder / file)]
    arrays = [folder / file for file in files if array_name(file)]
    if not (batches or arrays or tars):
        arrays = [folder / file for file in files if file.suffix.lower() == ".npz"]
    homes = sorted({file.parent for file in batches + arrays})
    if len(homes) > 1 and folder not in homes:
        held = some_of([str(home) for home in homes], 4)
        raise BrittleError(f"{folder} has arrays in several folders. Give one of them: {held}.")
    if not homes:
        return None
    if batches := [file for file in batches if file.parent == homes[0]]:
        return open_cifar(str(homes[0]), batches, choices)
    return (
        open_array_folder(homes[0], choices)
        if homes[0] == folder
        else open_source(homes[0], choices)
    )
