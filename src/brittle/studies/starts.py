"""The points at which quick PGD ended, kept until `strong` has gone on from them."""

import zlib

import numpy as np
import torch
from torch import Tensor

from brittle.core.naming import file_stem

LEVELS = 127


def start_file(norm: str, model: str, image: str) -> str:
    return f"searches/pgd_quick-{norm}/{file_stem(model)}/{file_stem(image)}.z"


def packed(perturbation: Tensor) -> bytes:
    """Compress a perturbation, at 8 bits a value."""
    change = perturbation.cpu().numpy()
    largest = np.abs(change).max() or np.float32(1)
    return zlib.compress(
        largest.tobytes() + np.rint(change / largest * LEVELS).astype("i1").tobytes(), 1
    )


def checked(content: bytes) -> bytes:
    """Raise an error if the content is damaged. It stays compressed, to save memory."""
    zlib.decompress(content)
    return content


def unpacked(content: bytes, clean: Tensor) -> Tensor:
    values = zlib.decompress(content)
    largest, levels = np.frombuffer(values[:4], "f4"), np.frombuffer(values[4:], "i1")
    return clean + torch.tensor(levels * largest / LEVELS).view_as(clean)
