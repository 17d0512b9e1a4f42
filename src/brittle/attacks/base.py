"""The base classes of attacks. An attack proposes pixels, and the engine does the rest.

Every tensor here has one row per image. The engine adds and removes rows between steps, so an
attack keeps its counters and schedules per row and never mixes rows. A built-in attack replaces its
state's tensors and changes none, and must bear a few steps past its end: the engine may go back.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from brittle.attacks.losses import negative_margin
from brittle.config.options import Options
from brittle.core.access import Access
from brittle.core.radii import NORMS, Norm
from brittle.threats import BALLS
from brittle.threats.ball import Ball
from brittle.threats.base import ThreatModel
from brittle.threats.criteria import MISCLASSIFICATION, TARGETED, Criterion

Loss = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) to one value a row


@dataclass
class Batch:
    """The images under attack."""

    clean: Tensor
    label: Tensor  # or the target, if the attack is targeted
    eps: Tensor  # infinite for a minimization attack
    seed: Tensor
    attempt: Tensor  # counts from 0; see `IterativeAttack.attempts`
    previous_adversarial: Tensor  # where the search ended at the next smaller radius, or `clean`
    is_largest_eps: Tensor
    target: Tensor  # a class that a cascade tells its stage to aim at, or -1
    image_seed: Tensor  # the same in every study, so that a random model's judge draws alike


@dataclass
class State:
    """An attack's memory between steps. Subclasses add tensors."""

    pixels: Tensor
    step: Tensor


class Scores(NamedTuple):
    logits: Tensor
    fooled: Tensor


class LossGradient(NamedTuple):
    fooled: Tensor
    loss: Tensor
    gradient: Tensor


class Oracle(Protocol):
    """The model as an attack sees it. It counts the passes and notices what fools the model.

    It refuses a call that the attack's `access` doesn't allow, and stops answering for an image
    whose budget is spent.
    """

    def fools(self, pixels: Tensor, rows: Tensor | None = None) -> Tensor:
        """Whether the class changes. Only `rows` are asked about; the others are False."""

    def query(self, pixels: Tensor, rows: Tensor | None = None) -> Scores:
        """The logits, and whether the class changes. The logits are NaN outside `rows`."""

    def probe(self, pixels: Tensor) -> Scores:
        """A query for a finite difference. Its point never counts as an adversarial example."""

    def gradient(self, pixels: Tensor, loss: Loss) -> LossGradient:
        """The loss and its gradient. A targeted attack gets their negatives, for the target."""

    def class_gradients(self, pixels: Tensor, classes: Tensor | int, reach: float) -> LossGradient:
        """The logit of each of row × k `classes` less the label's, and the gradient of each.

        They share one forward pass. A gradient may be left as zeros in a fooled row, and for a
        class that is more than `reach` times as far behind as the nearest.

        Given a number k, it returns that difference for every class, and the gradients of the
        `top_other_classes` among those differences.
        """

    def starting_points(self) -> Iterator[Tensor]:
        """A few other clean images, from which a decision-based attack may start."""

    def as_module(self) -> nn.Module:
        """A disposable copy of the model, for code that isn't ours."""


class Attack(Options):
    """The fields are the attack's settings; the docstring's first line describes it to users."""

    title: ClassVar[str] = ""
    # Raise it with any change to the results, so that older records are never continued.
    revision: ClassVar[int] = 1
    # The settings that differ under the paper's protocol; None if it isn't in the paper.
    paper: ClassVar[dict[str, Any] | None] = None
    access: ClassVar[Access] = Access.GRADIENTS
    follows_eps: ClassVar[bool] = True  # whether --eps replaces its radii
    # Whether it may search in half precision. Small probes and steps along a boundary may not.
    tolerates_half: ClassVar[bool] = False
    tolerates_tf32: ClassVar[bool] = False  # though not half precision
    # The default radii in each norm that it works in.
    radii: ClassVar[dict[Norm, str]] = {norm: NORMS[norm].radii for norm in BALLS}

    norm: Norm = "linf"

    @property
    def threat(self) -> Ball:
        return BALLS[self.norm]

    @property
    def threat_model(self) -> ThreatModel:
        """What makes pixels of its candidates. An attack outside a norm's ball has its own."""
        return self.threat

    @property
    def criterion(self) -> Criterion:
        return MISCLASSIFICATION

    def passes(self) -> float:
        """Roughly the forward passes that one search costs, a backward pass counting as one."""
        return 100

    def method(self) -> str:
        """Describe the attack with these settings, for the report."""
        return " ".join((self.__doc__ or "").split())

    def budget(self) -> int | None:
        """The most queries that the engine lets one search make."""
        return None

    def counted(self) -> str:
        """The records' column that a report takes its query counts from, if it has any."""
        return "" if self.access is Access.GRADIENTS else "queries"


class Targetable(Attack):
    """An attack that can aim at a class."""

    target: Annotated[str, BeforeValidator(str)] = ""

    @property
    def criterion(self) -> Criterion:
        return TARGETED if self.target else MISCLASSIFICATION

    def negative_margin(self, logits: Tensor, labels: Tensor) -> Tensor:
        """How near the logits are to a success. It is positive where they are one."""
        return self.criterion.objective(negative_margin(logits, labels))


L2_ONLY: dict[Norm, str] = {"l2": Attack.radii["l2"]}
QUERY_RADII: dict[Norm, str] = {"l2": "0.5,1,2,3,5", "linf": "1/255,2/255,4/255,8/255,16/255"}
# The threats that robustness is usually reported at.
BENCHMARK_RADII: dict[Norm, str] = {"linf": "4/255", "l2": "0.5"}


class SingleStepAttack(Attack):
    """Makes its examples in one go, with no search to cut short."""

    accepts_tuned_copy: ClassVar[bool] = True

    @abstractmethod
    def propose(self, model: Oracle, batch: Batch, radii: Sequence[float]) -> Iterator[Tensor]:
        """One batch of pixels for each radius."""


S = TypeVar("S", bound=State)


class IterativeAttack(Attack, Generic[S]):
    """Searches step by step. Its subclasses are the two families below."""

    # Whether a search that met no example hands `state.pixels` to the judge, at one more pass.
    judges_last_iterate: ClassVar[bool] = True

    def attempts(self, classes: int) -> int:
        """How many searches an image gets while none succeeds, such as one for each target."""
        return 1

    @abstractmethod
    def start(self, model: Oracle, batch: Batch) -> S: ...

    @abstractmethod
    def step(self, model: Oracle, batch: Batch, state: S) -> Tensor:
        """Advance `state` by one step, and say which rows are done."""


class FixedEpsilonAttack(IterativeAttack[S]):
    """Looks for any adversarial example within `batch.eps`."""


@dataclass
class RandomSearchState(State):
    loss: Tensor


class RandomSearch(FixedEpsilonAttack[RandomSearchState], Targetable):
    """Asks about one proposal a step. Unless it moves there, only its `step` changes."""

    access = Access.SCORES

    queries: int

    def passes(self) -> float:
        return self.queries

    def first_point(self, batch: Batch) -> Tensor:
        return batch.previous_adversarial

    def start(self, model: Oracle, batch: Batch) -> RandomSearchState:
        pixels = self.first_point(batch)
        loss = self.negative_margin(model.query(pixels).logits, batch.label)
        return RandomSearchState(pixels, torch.zeros_like(batch.label), loss)


class MinimizationAttack(IterativeAttack[S]):
    """Looks for the least distance. Its result is the closest fooling point that it asked about."""


class Cascade(Attack):
    """Runs attacks in turn, each on the images that those before it didn't break."""

    @abstractmethod
    def stages(self) -> dict[str, IterativeAttack[Any]]: ...

    def stages_for_a_random_model(self) -> dict[str, IterativeAttack[Any]]:
        return self.stages()


class Stage(NamedTuple):
    """One search that an adaptive cascade asks for."""

    name: str
    attack: IterativeAttack[Any]
    target: int = -1
    start: Tensor | None = None


@dataclass
class History:
    """What an adaptive cascade has learnt of one image at one radius. It is stored as JSON."""

    clean_margin: float = math.inf
    margins: dict[int, float] = field(default_factory=dict)  # the lowest to each class
    misled: bool = False  # the gradient disagreed with finite differences
    zero_gradient: bool = False
    failed: bool = False  # a search met NaN
    passes: list[int] = field(default_factory=list)  # spent by the end of each round
    efforts: list[float] = field(default_factory=list)  # the least that goes on after each round

    @classmethod
    def restore(cls, margins: dict[str, float], **others: Any) -> Self:
        return cls(margins={int(key): margin for key, margin in margins.items()}, **others)

    @property
    def margin(self) -> float:
        return min(self.margins.values(), default=math.inf)

    @property
    def distrusts_gradient(self) -> bool:
        return self.misled or self.zero_gradient or self.failed

    def note(self, target: int, margin: float) -> None:
        self.margins[target] = min(self.margins.get(target, math.inf), margin)


class AdaptiveCascade(Cascade):
    """Chooses each image's searches from its own history, in rounds."""

    effort: float

    def goes_on(self, history: History) -> bool:
        return max(history.efforts, default=0) <= self.effort

    @abstractmethod
    def next_round(self, history: History) -> Generator[Stage, Any, None]:
        """Yield stages, each of which is answered with its last state, and update `history`."""
