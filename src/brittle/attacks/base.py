"""What an attack is: it walks through pixel space, and the engine does the rest.

Every tensor here has one row per image. The engine adds and removes rows between steps, so an
attack keeps its counters and schedules per row and never mixes rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from pydantic import Field
from torch import Tensor

from brittle.options import Options
from brittle.radii import Norm

Loss = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) to one value a row


@dataclass
class Task:
    clean: Tensor
    label: Tensor
    radius: Tensor
    seed: Tensor


@dataclass
class State:
    """An attack's memory between steps. Subclasses add tensors."""

    pixels: Tensor
    step: Tensor


class Reply(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


class Oracle(Protocol):
    """The model as an attack sees it. It counts the passes and notices what fools the model."""

    def logits(self, pixels: Tensor) -> Tensor: ...

    def gradient(self, pixels: Tensor, loss: Loss) -> Reply: ...


class Attack(Options):
    """The fields are the attack's settings; the docstring's first line describes it to users."""

    title: ClassVar[str]
    # Raise it with any change that alters results, so that older records are not continued.
    revision: ClassVar[int] = 1
    # The settings that differ under the paper's protocol.
    paper: ClassVar[dict[str, Any]] = {}
    radii: ClassVar[dict[Norm, str]] = {
        "linf": "0.1/255,0.3/255,0.5/255,1/255,3/255",
        "l2": "0.1,0.25,0.5,1,3",
    }

    norm: Norm = Field("linf", description="linf or l2")

    @abstractmethod
    def passes(self) -> float:
        """Roughly the forward passes that one search costs, a backward pass counting as one."""


class DirectAttack(Attack):
    """Makes its examples in one go, with no search to cut short."""

    @abstractmethod
    def propose(self, model: Oracle, task: Task, radii: Sequence[float]) -> Iterator[Tensor]:
        """One batch of pixels for each radius."""


S = TypeVar("S", bound=State)


class IterativeAttack(Attack, Generic[S]):
    """Searches step by step, inside `task.radius`."""

    @abstractmethod
    def start(self, task: Task) -> S: ...

    @abstractmethod
    def step(self, model: Oracle, task: Task, state: S) -> Tensor:
        """Advance `state` by one step, and say which rows have used up their budget."""
