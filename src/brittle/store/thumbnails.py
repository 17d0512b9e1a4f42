"""Small copies of the images that the report pictures, so that it needs no data to be rebuilt."""

import io
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from brittle.store.pictures import to_image
from brittle.store.run import RunStore

FILE, SIDE = "thumbnails.parquet", 128
THUMBNAILS = pa.schema({"image": pa.string(), "png": pa.binary()})


def png(pixels: NDArray[np.floating], side: int | None = None) -> bytes:
    """Encode channels × height × width pixels, shrunk to fit `side` if that is given."""
    to_image(pixels, side).save(content := io.BytesIO(), "png")
    return content.getvalue()


def stored_thumbnails(store: RunStore) -> dict[str, bytes]:
    return {row["image"]: row["png"] for row in store.table(FILE, THUMBNAILS).to_pylist()}


def add_thumbnails(store: RunStore, images: Mapping[str, NDArray[np.floating]]) -> None:
    kept = stored_thumbnails(store) | {name: png(pixels, SIDE) for name, pixels in images.items()}
    store.save_table(FILE, pa.table([list(kept), list(kept.values())], schema=THUMBNAILS))
