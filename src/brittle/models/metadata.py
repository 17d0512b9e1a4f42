"""Finds class names and a normaliser among the entries of a weights file or an ONNX file."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

CLASS_KEYS = (
    "class_to_idx", "label2id", "idx_to_class", "id2label",
    "classes", "class_names", "label_names", "names", "labels",
)  # fmt: skip
MEAN = re.compile(r"(.*\.)?_?((pixel|image|img|input|data|new|norm\w*)_)?(?P<word>mean|mu)", re.I)


class Normaliser(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


def classes_in(entries: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The names of the outputs, from a list or from a dict that goes either way."""
    for key in CLASS_KEYS:
        found = (value for name, value in entries.items() if name.rpartition(".")[2] == key)
        if names := next(filter(None, map(_in_order, found)), None):
            return names
    return None


def _in_order(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return None
    if all(isinstance(number, int) for number in value.values()):
        value = {number: name for name, number in value.items()}
    by_number = {str(number): name for number, name in value.items()}
    names: tuple[Any, ...] = tuple(by_number.get(str(n)) for n in range(len(value)))
    return names if len(names) > 1 and all(isinstance(name, str) for name in names) else None


def normalisers_in(entries: Mapping[str, Any]) -> Iterator[tuple[str, str, Normaliser]]:
    """Yield each mean that has a std beside it: their keys, and their values for 0 to 1."""
    for key, value in entries.items():
        if not (match := MEAN.fullmatch(key)):
            continue
        for word in ("std", "sigma", "STD"):
            other = key[: match.start("word")] + word
            mean, std = _numbers(value), _numbers(entries.get(other))
            if mean and std and min(std) > 0:
                scale = 255 if max(mean) > 1 else 1
                scaled = (tuple(float(f"{x / scale:.7g}") for x in xs) for xs in (mean, std))
                yield key, other, Normaliser(*scaled)


def _numbers(value: Any) -> list[float]:
    """One number or three, or else none."""
    value = value.flatten().tolist() if isinstance(value, Tensor) else value
    fits = isinstance(value, list | tuple) and len(value) in (1, 3)
    return list(value) if fits and all(isinstance(x, int | float) for x in value) else []
