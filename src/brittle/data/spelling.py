"""Joins labels that look the same, and differ only in how their spaces or accents are encoded."""

import unicodedata
from collections.abc import Sequence
from typing import TypeVar

L = TypeVar("L", bound=str | int | None)


def one_spelling(labels: Sequence[L]) -> list[L]:
    """A name that has only one spelling keeps it, since its place in sorted order may matter."""
    names = {label: _as_seen(label) for label in set(labels) if isinstance(label, str)}
    chosen = {names[name]: name for name in sorted(names, key=lambda n: (n == names[n], n))}
    return [chosen[names[label]] if isinstance(label, str) else label for label in labels]


def _as_seen(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())
