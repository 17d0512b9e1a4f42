"""The truth of a run: what each measurement was, and what it found for each image."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel


class Description(BaseModel):
    """All that a report needs to know of a measurement, so that it never needs the study's code."""

    study: str
    norm: str = ""
    kind: Literal["clean", "radius", "distance", "classwise"]
    title: str
    method: str
    radii: tuple[float, ...] = ()  # where its accuracy is reported
    attacks: tuple[str, ...] = ()  # the names in its records' `attack` column
    gradient_free: tuple[str, ...] = ()  # those of them that need no gradient
    # Everything that its results depend on, besides the model, the images and the seed.
    settings: dict[str, Any] = {}

    @property
    def key(self) -> str:
        return f"{self.study}-{self.norm}" if self.norm else self.study


class Status(StrEnum):
    OK = "ok"
    NOT_FOUND = "not_found"  # a least-distance search found no example: the distance is infinite
    NUMERICAL_FAILURE = "numerical_failure"  # NaN logits or gradient: neither robust nor fooled
    INVALID = "invalid"  # the attack left the radius or the pixel range: neither, too


@dataclass(frozen=True, kw_only=True)
class Record:
    study: str
    model: str
    source: str = ""
    condition: str = ""
    norm: str = ""
    eps: float | None = None
    image: str
    label: int | None
    prediction: int | None
    correct: bool | None
    distance: float | None = None
    queries: int = 0
    status: str = Status.OK
    attack: str = ""
    zero_gradient: bool = False
    file: str = ""
    png_fooled: bool | None = None


@dataclass(frozen=True)
class Example:
    """The pixels behind a record, each channels × height × width."""

    record: Record
    clean: NDArray[np.float32]
    adversarial: NDArray[np.float32]


@dataclass
class ImageResult:
    """All of one measurement's records for one image. They reach the store together."""

    records: list[Record] = field(default_factory=list)
    example: Example | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # exports, by the records' `file`
