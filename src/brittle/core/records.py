"""The types that a run stores: what each measurement was, and what it found for each image."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from brittle.core.naming import file_stem
from brittle.core.radii import NORMS, format_radius

Precision = Literal["fp32", "fp16", "bf16"]
AttackKind = Literal["radius", "distance", "classwise"]
GridKind = Literal["transfer", "universal", "corruptions", "frequency", "fourier", "conditions"]
NOISE = "(random noise)"  # the source of the control for universal perturbations
SAVED = " (saved)"  # ends the source of a universal perturbation that was read from a file
RELEASED = "ImageNet-C"  # the kind of data that has no clean images
UNION = "union"  # the study of the images that survive every threat
TRANSFORMS = "transforms"  # the study of a user's own corruptions
SHIFTS = "shifts"  # the study of further test sets, which have images of their own
CERTIFY = "certify"  # the study that proves a lower bound
SET_AS = {"pgd_quick": "pgd", "spatial_fill": "spatial"}  # these take another study's settings
FRAGILE = 3  # how many images keep their pixels, for each model and measurement
# The query counts at which a search's best distance is noted.
TRACE_MARKS = (1, 2, 3, 5, 7, *(m * 10**k for k in range(7) for m in (10, 15, 20, 30, 50, 70)))


class Description(BaseModel):
    """All that a report needs to know of a measurement, so that it never needs the study's code."""

    study: str
    norm: str = ""
    condition: str = ""  # the user's name for it, if it is one transform or one shifted test set
    kind: Literal["clean", "spectrum", "proof"] | AttackKind | GridKind
    title: str
    method: str
    radii: tuple[float, ...] = ()  # where its accuracy is reported
    added_radii: tuple[float, ...] = ()  # those that joined because the default ones were too small
    attacks: tuple[str, ...] = ()  # the names in its records' `attack` column
    gradient_free: tuple[str, ...] = ()  # those of them that need no gradient
    counted: str = ""  # for a query attack, the records' column that holds its count
    effort: float | None = None  # an adaptive cascade's; records of a lower one are redone
    raised_efforts: dict[str, float] = {}  # of the models whose accuracy was still falling
    view: dict[str, Any] = {}  # what shapes its report, but not its records
    # Everything that its results depend on, besides the model, the images and the seed.
    settings: dict[str, Any] = {}

    @property
    def key(self) -> str:
        if self.condition:
            return f"{self.study}-{file_stem(self.condition)}"
        return f"{self.study}-{self.norm}" if self.norm else self.study

    @property
    def set_as(self) -> str:
        """The name that its settings go by, as in --set NAME.KEY=VALUE."""
        return SET_AS.get(self.study, self.study)

    @property
    def adaptive(self) -> bool:
        """Whether it is an adaptive cascade, which has an effort."""
        return self.effort is not None

    def effort_for(self, model: str) -> float | None:
        """The effort that this model is searched at, if it is an adaptive cascade."""
        return self.effort and max(self.effort, self.raised_efforts.get(model, 0))

    @property
    def is_gradient_free(self) -> bool:
        """Whether none of its attacks needs a gradient."""
        return self.attacks == self.gradient_free

    @property
    def epsilons(self) -> list[float]:
        """The radii at which each image has a record, in the order that they joined the run."""
        return list(self.settings.get("eps", ()))

    @property
    def fixed_radii(self) -> set[float]:
        """The radii that don't depend on the models, and so are the same from run to run."""
        return set(self.radii) - set(self.added_radii)

    @property
    def revision(self) -> int:
        return int(self.settings["revision"])

    @property
    def heading(self) -> str:
        threat = NORMS[self.norm].title if self.norm else self.title
        return self.title if threat == self.title else f"{self.title}, {threat}"

    @property
    def target(self) -> str:
        """How its targets were chosen, if it is targeted."""
        return "" if self.is_own else str(self.settings.get("target", ""))

    @property
    def is_own(self) -> bool:
        """Whether it is a user's attack or transform."""
        return "code" in self.settings

    @property
    def is_control(self) -> bool:
        return bool(self.view.get("control"))


class SearchPrecision(BaseModel):
    """The precision and compiling that one model is searched with, by attacks that allow them."""

    precision: Precision = "fp32"
    # In each norm, the least radius that it is used at. Below that, the search is in fp32.
    least_radius: dict[str, float] = {}
    # Likewise for the backward pass alone, which serves smaller radii.
    least_radius_backward: dict[str, float] = {}
    compiled: bool = False

    def __str__(self) -> str:
        spans = [
            f"{self.precision} from {NORMS[norm].title} {format_radius(radius, norm)} up"
            for norm, radius in self.least_radius.items()
        ]
        spans += [
            f"{self.precision} backward passes from {NORMS[norm].title} "
            f"{format_radius(radius, norm)} up"
            for norm, radius in self.least_radius_backward.items()
        ]
        precision = ", ".join(spans) or "fp32"
        return f"{precision}, compiled" if self.compiled else precision


class Status(StrEnum):
    OK = "ok"
    NOT_FOUND = "not_found"  # a least-distance search found no example: the distance is infinite
    NUMERICAL_FAILURE = "numerical_failure"  # NaN logits or gradient: neither robust nor fooled
    INVALID = "invalid"  # the attack left the radius or the pixel range: neither, too


@dataclass(kw_only=True, slots=True)  # a frozen one takes three times as long to make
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
    probes: int = 0
    attack: str = ""
    zero_gradient: bool = False
    file: str = ""
    png_fooled: bool | None = None
    trace_queries: list[int] | None = None
    trace_distances: list[float] | None = None
    spectrum: list[float] | None = None
    target: int | None = None
    hit: float | None = None  # whether the answer is the target, or in what share of the draws
    parameters: list[float] | None = None  # of a patch or a rotation
    expected_accuracy: float | None = None  # of a random model, on fresh draws
    selection_score: float | None = None  # on other draws; the lowest is the best example
    effort: float | None = None  # of an adaptive cascade
    round_passes: list[int] | None = None  # that it had spent by the end of each round
    round_efforts: list[float] | None = None  # the effort needed to run the next round
    confidence: float | None = None  # the probability of the predicted class
    proved_radius: float | None = None  # within which no perturbation changes the class

    @property
    def succeeded(self) -> bool:
        """Whether an attack got what it was after: a wrong answer, or else its target."""
        return bool(self.attack) and self.target in (None, self.prediction)


@dataclass(frozen=True)
class Example:
    """The pixels behind a record, each channels × height × width."""

    record: Record
    clean: NDArray[np.float32]
    adversarial: NDArray[np.float32]

    @property
    def rank(self) -> tuple[float, int, str]:
        """A sort key that puts the smallest perturbation first. L∞ distances are scaled to L2."""
        scale = self.clean.size ** NORMS[self.record.norm].to_l2
        size = float(f"{scale * (self.record.distance or 0):.3g}")  # so rounding breaks no tie
        return size, self.record.queries, self.record.image


@dataclass
class ImageResult:
    """All of one measurement's records for one image. They reach the store together."""

    records: list[Record] = field(default_factory=list)
    example: Example | None = None
    files: dict[str, bytes] = field(default_factory=dict)  # exports, by the records' `file`


@dataclass(frozen=True)
class TransferPerturbation:
    """One image's transfer perturbations. Each array has a row for each radius."""

    levels: NDArray[np.int16]  # the perturbation, where the largest level is the radius
    failed: NDArray[np.bool_]
    zero_gradient: NDArray[np.bool_]


@dataclass(frozen=True)
class UniversalPerturbation:
    """A universal perturbation, channels × height × width."""

    perturbation: NDArray[np.float32]
    source: str
    radius: float
    seen: frozenset[str] = frozenset()  # the digests of the images that it was fitted on
