"""A dataset's own numbers for its classes, and the names that its labels stand for."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from brittle.core.errors import BrittleError
from brittle.data.source import Label, Source

Numbering = dict[int, str]  # a class's name by its number; empty if the names are unknown


def numbering_of(names: Sequence[str]) -> Numbering:
    """Number the names in order. Names that repeat can't tell their classes apart."""
    return dict(enumerate(names)) if len(set(names)) == len(names) else {}


def row_numberings(dataset: Any, label_key: str | None) -> list[Numbering]:
    """The numbering of each row of a dataset, whose parts may each have their own."""
    if isinstance(dataset, Subset):
        whole = row_numberings(dataset.dataset, label_key)
        return [whole[index] for index in dataset.indices]
    own = _own_numbering(dataset, label_key)
    if isinstance(dataset, ConcatDataset):
        parts = [row for part in dataset.datasets for row in row_numberings(part, label_key)]
        return [part or own for part in parts]
    return [own] * len(dataset)


def _own_numbering(dataset: Any, label_key: str | None) -> Numbering:
    if getattr(dataset, "target_transform", None) is not None:
        return {}
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's
        return numbering_of(getattr(features.get(label_key), "names", []))
    names = getattr(dataset, "classes", None)
    numbers = names if isinstance(names, Mapping) else getattr(dataset, "class_to_idx", None)
    names = list(names) if isinstance(names, Iterable) else []
    if not all(isinstance(name, str) for name in names):
        return {}
    # Where `classes` was given other names, `class_to_idx` is left over from the folders.
    if not isinstance(numbers, Mapping) or (names and not _renumbers(numbers, names)):
        return numbering_of([str(name) for name in names])
    numbers = _as_sampled(dataset, numbers)
    plain = all(isinstance(k, str) and isinstance(n, Integral) for k, n in numbers.items())
    numbering = {int(number): name for name, number in numbers.items()} if plain else {}
    return numbering if len(numbering) == len(numbers) else {}  # else several share a number


def _renumbers(numbers: Mapping[str, int], names: Sequence[str]) -> bool:
    return bool(numbers) and (set(names) <= numbers.keys() or numbers.keys() <= set(names))


def _as_sampled(dataset: Any, numbers: Mapping[str, int]) -> Mapping[str, int]:
    """Catch an ImageFolder whose `class_to_idx` or `samples` was renumbered without the other."""
    from torchvision.datasets import DatasetFolder

    if not isinstance(dataset, DatasetFolder):
        return numbers
    pairs = {(Path(file).parent.name, number) for file, number in dataset.samples}
    sampled, disagreeing = dict(pairs), pairs - numbers.items()
    if disagreeing and len(sampled) == len(pairs) and sampled.keys() <= numbers.keys():
        if list(numbers.items()) == [(name, n) for n, name in enumerate(sorted(numbers))]:
            return {}  # it is as ImageFolder made it, so the samples were renumbered on purpose
        name, number = min(disagreeing)
        raise BrittleError(
            f"The dataset's class_to_idx gives {name!r} the number {numbers[name]}, but its "
            f"samples of that folder have {number}. Make its classes' numbers agree in both."
        )
    return numbers


def name_rows(
    source: Source, written: Sequence[Any], numberings: Sequence[Numbering]
) -> list[Label]:
    """Turn each row's number into its class's name, and give the source those classes."""
    labels = [plain_label(label, source.name) for label in written]
    distinct = list({id(numbering): numbering for numbering in numberings}.values())
    pairs = sorted({pair for numbering in distinct for pair in numbering.items()})
    names = tuple(dict.fromkeys(name for _, name in pairs))
    agree = len(pairs) == len(names) == len(dict(pairs))
    if not all(distinct):
        if not agree:
            raise BrittleError(
                f"The parts of {source.name} number their classes differently, and some don't name "
                "them. Give them all the same class_to_idx, or run each part alone."
            )
        if names:
            source.notes.append(
                f"Only some parts of {source.name} name their classes, so labels go by number. "
                "Check that all parts number them alike."
            )
        return labels
    numbered = [row for row, label in enumerate(labels) if isinstance(label, int) and label != -1]
    if unnamed := [labels[row] for row in numbered if labels[row] not in numberings[row]]:
        if agree:
            return labels  # the names are left from other labels
        raise BrittleError(
            f"The label {unnamed[0]} is not among the dataset's own classes, in {source.name}."
        )
    if agree:
        source.classes, source.numbers = names, {name: number for number, name in pairs}
    else:
        source.classes = tuple(sorted(names))
        source.notes.append(
            f"The parts of {source.name} number their classes differently, so labels go by name."
        )
    return [
        numbering.get(label, label) if isinstance(label, int) else label
        for label, numbering in zip(labels, numberings, strict=True)
    ]


def plain_label(value: Any, where: str = "the data") -> Label:
    if value is None or type(value) is int:
        return value
    if isinstance(value, str):
        return str(value)
    try:
        return _whole(torch.as_tensor(value, dtype=torch.float64).item())
    except (RuntimeError, TypeError, ValueError):
        raise BrittleError(
            f"A label must be one class number or name, not {value!r} as in {where}."
        ) from None


def _whole(number: float) -> int:
    if not number.is_integer():
        raise ValueError(number)
    return int(number)
