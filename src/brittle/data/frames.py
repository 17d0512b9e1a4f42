"""A pandas DataFrame, whose rows name image files as a label sheet's do, or hold the images."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from brittle.core.errors import BrittleError
from brittle.data.choices import NO_LABELS, Choices
from brittle.data.memory import open_memory
from brittle.data.source import Source
from brittle.data.tables import label_column, open_table

NAME = "the given DataFrame"


@dataclass
class Rows:
    """A DataFrame's rows as dicts, with each image file's bytes opened when they are read."""

    rows: list[dict[str, Any]]
    image: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = (row := self.rows[index])[self.image]
        image = image["bytes"] if isinstance(image, Mapping) else image
        return row | {self.image: Image.open(io.BytesIO(image)) if type(image) is bytes else image}


def open_frame(frame: pd.DataFrame, choices: Choices) -> Source:
    if frame.empty:
        raise BrittleError("The data holds no images.")
    places = frame.index.to_flat_index()
    if frame.index.name is not None and frame.index.name not in frame:
        frame = frame.reset_index()
    frame = frame.set_axis([str(key).strip().casefold() for key in frame.columns], axis=1)
    first = frame.iloc[0]
    images = [key for key, cell in first.items() if _is_picture(cell)]
    if not images or (choices.image_column and choices.image_column.casefold() not in images):
        text = frame.drop(columns=images).astype(object).map(_text)
        return open_table(NAME, Path(), text.set_axis(places.rename("row")), choices, "DataFrame")
    image = choices.image(NAME, images)
    label = label_column(NAME, frame.drop(columns=images).astype(object).map(_text), choices)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    choices = replace(choices, image_column=image, label_column=label or NO_LABELS)
    return open_memory(Rows(rows, image), choices, NAME)


def _is_picture(cell: Any) -> bool:
    if isinstance(cell, Mapping):  # as Hugging Face's parquet files hold one
        cell = cell.get("bytes")
    return isinstance(cell, Image.Image | bytes) or getattr(cell, "ndim", 0) > 1


def _text(cell: Any) -> str:
    """A cell as a label sheet would have it, but with True and False as 1 and 0."""
    if isinstance(cell, os.PathLike):
        return str(os.fspath(cell))
    if pd.api.types.is_bool(cell):
        return str(int(cell))
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.api.types.is_scalar(cell) and pd.isna(cell) else str(cell).strip()
