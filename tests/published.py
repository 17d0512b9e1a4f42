"""The same small images in each published format, written by that format's own library."""

import gzip
import io
import struct
from pathlib import Path

import datasets
import numpy as np
import torch
import webdataset
from PIL import Image
from toys import SIDE, linear

from brittle.data import open_source
from brittle.data.choices import Choices
from brittle.data.pixels import ImageSpace

NAMES = ["doe", "ant", "cow", "bee"]  # not in sorted order
NET = linear(4)


def examples(count=12):
    """N × H × W × C bytes and NET's answers, sorted by class as published sets often are."""
    images = np.random.default_rng(0).integers(70, 186, (count, SIDE, SIDE, 3), np.uint8)
    labels = NET(as_tensor(images)).argmax(1).numpy()
    order = labels.argsort(kind="stable")
    return images[order], labels[order]


def as_tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2) / 255


def png(image):
    content = io.BytesIO()
    Image.fromarray(image).save(content, "png")
    return content.getvalue()


def pictures(folder, images, suffix="png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{row}.{suffix}", "png")


def hugging_face(images, names=NAMES, image="image", **columns):
    cells = [{"bytes": png(pixels), "path": None} for pixels in images]
    table = datasets.Dataset.from_dict({image: cells} | {k: list(v) for k, v in columns.items()})
    for column in columns if names else ():
        table = table.cast_column(column, datasets.ClassLabel(names=names))
    return table.cast_column(image, datasets.Image())


def parquet(file, images, rows_in_group=5, **given):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    hugging_face(images, **given).to_parquet(file, batch_size=rows_in_group)
    return file


def tar(file, images, keys=None, **members):
    with webdataset.TarWriter(str(file)) as writer:
        for row, image in enumerate(images):
            sample = {suffix: values[row] for suffix, values in members.items()}
            writer.write({"__key__": keys[row] if keys else str(row), "png": image} | sample)
    return file


def idx(file, array):
    content = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    content += array.astype(np.uint8).tobytes()
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(gzip.compress(content) if str(file).endswith(".gz") else content)
    return file


def opened(data, **choices):
    return open_source(data, Choices(**choices))


def contents(data, shape=(3, SIDE, SIDE), **choices):
    """Every image's pixels, and its label, in the source's order."""
    source, space = opened(data, **choices), ImageSpace(shape, 1)
    source.fetch(source.items)
    images = [space.pixels(source.read(item)[0]) for item in source.items]
    return torch.stack(images), [item.label for item in source.items]


def holds(data, images, labels, **choices):
    found, written = contents(data, **choices)
    return torch.equal(found, as_tensor(images)) and written == list(labels)
