"""Parquet files of images, as Hugging Face's `datasets` writes them."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from brittle.core.errors import BrittleError, some_of
from brittle.data.choices import Choices
from brittle.data.classes import Numbering, name_rows, numbering_of
from brittle.data.packed import PackedSource, check_bytes, check_count, list_split, reading
from brittle.data.splits import is_split_heading

if TYPE_CHECKING:
    from pandas import DataFrame

BATCH_ROWS = 32
BUFFER_BYTES = 2**20  # without a buffer, PyArrow reads a whole row group at once
NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(kw_only=True)
class ParquetSource(PackedSource):
    column: str

    def extract(self, shard: int, rows: list[int]) -> Iterator[bytes]:
        with _open(self.files[shard]) as table:
            end = 0
            for group in range(table.num_row_groups):
                start, end = end, end + table.metadata.row_group(group).num_rows
                if wanted := rows[bisect_left(rows, start) : bisect_left(rows, end)]:
                    for cell in _cells(table, group, self.column, [row - start for row in wanted]):
                        yield _content(cell, self.files[shard])


def open_parquet(
    name: str, files: Mapping[Path, dict[str, str]], choices: Choices, part: str
) -> ParquetSource:
    """Open files, each with the columns that its folders add, as `label=3/` does."""
    import pandas as pd

    counts, numberings, tables = [], list[Numbering](), []
    first, columns = next(iter(files)), None
    for file, partitions in files.items():
        with reading(file, "a parquet file"), _open(file) as table:
            schema = table.schema_arrow
            image, label = own = _columns(file, schema, list(partitions), choices)
            if own != (columns := columns or own):
                raise BrittleError(f"{file} has other columns than {first}. Give one of them.")
            counts.append(count := table.metadata.num_rows)
            check_count(file, count)
            check_count(name, sum(counts))
            _check_sizes(file, table.metadata)
            tables.append(_values(table, label).assign(**_typed(partitions)))
            numberings += [numbering_of(_names(schema, label))] * count
    source = ParquetSource(
        name=name, kind="parquet", items=[], files=list(files), counts=counts, column=image
    )
    values = pd.concat(tables, ignore_index=True)
    written = values.pop(label).tolist() if label else [None] * len(values)
    written = [None if pd.isna(value) else value for value in written]
    source.label_column = label or ""
    list_split(source, name_rows(source, written, numberings), values, choices, part=part)
    return source


def _values(table: pq.ParquetFile, label: str | None) -> "DataFrame":
    """The labels, and the other columns that hold one plain value for each row."""
    schema = table.schema_arrow
    keys = [field.name for field in schema if _holds_labels(field.type)]
    values = table.read(keys).to_pandas(ignore_metadata=True)
    for key in keys:
        if key != label and (names := _names(schema, key)):
            values[key] = values[key].map(dict(enumerate(names)))
    return values.reindex(range(table.metadata.num_rows))


def _typed(partitions: dict[str, str]) -> dict[str, Any]:
    return {
        key: None if text == NULL else int(text) if re.fullmatch(r"-?\d+", text) else text
        for key, text in partitions.items()
    }


def _open(file: Path) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)


def _columns(
    file: Path, schema: pa.Schema, partitions: list[str], choices: Choices
) -> tuple[str, str | None]:
    if not (images := [field.name for field in schema if _holds_files(field.type)]):
        raise BrittleError(
            f"{file} has no column of image files, only {some_of(schema.names)}. "
            "With `datasets`, cast the images' column to Image() before saving."
        )
    labels = [field.name for field in schema if _holds_labels(field.type)]
    labels += [key for key in partitions if key not in labels]
    lists = [field.name for field in schema if field.name not in (*images, *labels)]
    if lists and not (labels or choices.label_column):
        raise BrittleError(
            f"{file} has no column with one class for each image, only {some_of(lists)}. "
            "To go without labels, pass --label-column none."
        )
    if not choices.label_column:
        labels = [column for column in labels if not is_split_heading(column)]
    named = [column for column in labels if _names(schema, column)]
    return choices.image(file, images), choices.label(file, labels, named)


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _holds_labels(kind: pa.DataType) -> bool:
    text = kind in (pa.string(), pa.large_string(), pa.string_view())
    return bool(text or pa.types.is_primitive(kind) or pa.types.is_dictionary(kind))


def _names(schema: pa.Schema, column: str | None) -> list[str]:
    """The names of a `ClassLabel` column's classes."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = about.get("info", {}).get("features", {}).get(column)
    return list(feature.get("names") or []) if isinstance(feature, dict) else []


def _check_sizes(file: Path, metadata: pq.FileMetaData) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        check_bytes(file, "a row", group.total_byte_size / max(1, group.num_rows))


def _cells(table: pq.ParquetFile, group: int, column: str, rows: list[int]) -> Iterator[Any]:
    end = 0
    for batch in table.iter_batches(BATCH_ROWS, [group], [column], use_threads=False):
        start, end = end, end + len(batch)
        for row in rows[bisect_left(rows, start) : bisect_left(rows, end)]:
            yield batch.column(0)[row - start].as_py()
        if end > rows[-1]:
            return


def _content(cell: Any, file: Path) -> bytes:
    """A cell's image file, which is in the cell or at the path that the cell gives."""
    if not isinstance(cell, dict):
        return cell or b""
    if cell["bytes"] is not None or not cell.get("path"):
        return cell["bytes"] or b""
    if not (path := file.parent / cell["path"]).is_file():
        raise BrittleError(f"{file} holds only the paths of its images, and {path} is not there.")
    check_bytes(file, str(path), path.stat().st_size)
    return bytes(path.read_bytes())
