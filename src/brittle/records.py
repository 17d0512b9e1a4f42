"""One row of the truth: what one measurement found for one image."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray


class Status(StrEnum):
    OK = "ok"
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


@dataclass(frozen=True)
class Example:
    """The pixels behind a record, each channels × height × width."""

    record: Record
    clean: NDArray[np.float32]
    adversarial: NDArray[np.float32]


@dataclass(frozen=True)
class ImageResult:
    """All of one measurement's records for one image. They reach the store together."""

    records: list[Record]
    examples: list[Example]
