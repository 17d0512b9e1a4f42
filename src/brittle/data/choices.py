"""Which part of published data to read, and what to say when that is not plain."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from brittle.core.errors import BrittleError, some_of
from brittle.data.splits import (
    BLANK,
    HUMP,
    SPLITS,
    as_text,
    split_columns,
    split_folders,
    split_of,
    unset_flags,
)

if TYPE_CHECKING:
    from pandas import Series

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "data", "pixel_values")
LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "cls", "category")
NO_LABELS = "none"
ALL = "all"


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

    def part(
        self, name: object, parts: Sequence[str], or_all: bool = False
    ) -> tuple[str, list[str]]:
        """Pick a split, and note it if the data's only held-out one was taken unasked."""
        if self.split is not None:
            found = self.named(parts)
        else:
            trained = [part for part in parts if split_of(part) == "train"]
            found = [part for part in parts if part not in trained] or trained
        if len(found) != 1 or (self.split is None and len(parts) > 1 and not split_of(found[0])):
            problem = "several splits" if found else f"no split {self.split!r}"
            listed = some_of(list(parts), 30) + (f", or {ALL}" if or_all else "")
            raise BrittleError(f"{name} has {problem}. Pick one with --split: {listed}.")
        others = [part for part in parts if part != found[0]]
        note = f"The split {found[0]} was read, and not {some_of(others)}. --split picks another."
        return found[0], [note] if others and self.split is None else []

    def named(self, parts: Sequence[str]) -> list[str]:
        """The parts that `split` names: in full, by some of their words, or by synonyms."""
        if self.split is None or self.split in parts:
            return [part for part in parts if part == self.split]
        for synonyms, fits in product(({}, SPLITS), (set.__eq__, set.issubset)):
            wanted = _words(self.split, synonyms)
            if wanted and (found := [p for p in parts if fits(wanted, _words(p, synonyms))]):
                return found
        return []

    def rows(
        self, name: object, table: Any, paths: Sequence[str] = ()
    ) -> tuple[list[int] | None, list[str]]:
        """The rows of one split, by a column or else by their folders. None stands for all of them.

        The table is anything that `pandas.DataFrame` takes, without the images and the labels.
        """
        import pandas as pd

        if self.split == ALL:
            return None, []
        table = pd.DataFrame(table)
        heading, equals, value = (self.split or "").partition("=")
        if equals and (named := [key for key in table if key.casefold() == heading.casefold()]):
            column = table[named].iloc[:, :1]
            rows, _ = replace(self, split=value)._rows(name, as_text(column.iloc[:, 0]))
            if split_columns(column):
                return rows, []
            held, notes = replace(self, split=None).rows(name, table, paths)
            if held is not None and not (rows := sorted({*rows} & {*held})):
                raise BrittleError(f"No held-out row of {name} has {self.split}.")
            return rows, notes
        if not (columns := split_columns(table)):
            if folders := split_folders(paths):
                return self._rows(name, pd.Series(folders, name="folder"))
            if flags := unset_flags(table):
                raise BrittleError(
                    f"The column {flags[0]!r} of {name} is blank, so it holds no row out from "
                    f"training. Fill it, or to measure on every row, pass --split {ALL}."
                )
            return None, []
        # Columns that name their splits go before those that number them, such as folds.
        columns = [own for own in columns if any(map(split_of, own.unique()))] or columns
        if len({_training(column) for column in columns}) > 1:
            headings = [column.name for column in columns]
            raise BrittleError(
                f"In {name}, the columns {some_of(headings)} split the rows differently. Pick with "
                f"--split COLUMN=VALUE, or take every row with --split {ALL}."
            )
        return self._rows(name, max(columns, key=lambda column: column.nunique()))

    def _rows(self, name: object, splits: "Series") -> tuple[list[int], list[str]]:
        parts = sorted(splits.unique())
        if self.split is None and {split_of(part) for part in parts} == {"train"}:
            raise BrittleError(
                f"The column {splits.name!r} of {name} marks every row as training data. "
                f"To measure on those rows, pass --split {ALL}."
            )
        if self.split is None and BLANK in parts:
            row = f"{splits.index.name or 'row'} {(splits == BLANK).idxmax()}"
            raise BrittleError(
                f"{name}, {row}, has no {splits.name!r}. Fill it or delete the row, or pick with "
                f"--split: {some_of(parts, 30)}, or {ALL}."
            )
        part, notes = self.part(f"{name} (by its {splits.name!r})", parts, or_all=True)
        return np.flatnonzero(splits == part).tolist(), notes


def _training(splits: "Series") -> tuple[Any, ...]:
    """Which rows are for training, or how they are grouped if the column doesn't say."""
    trained = [part for part in splits.unique() if split_of(part) == "train"]
    return tuple(splits.isin(trained) if any(map(split_of, splits.unique())) else splits)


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


def _words(name: str, synonyms: Mapping[str, str]) -> set[str]:
    words = re.findall(r"[^\W_]+", HUMP.sub(" ", name).casefold())
    return {synonyms.get(word, word) for word in words}
