"""The base classes of attacks. An attack proposes pixels, and the engine does the rest.

Every tensor here has one row per image. The engine adds and removes rows between steps, so an
attack keeps its counters and schedules per row and never mixes rows. A built-in attack replaces its
state's tensors and changes none, and must bear a few steps past its end: the engine may go back.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar, cast

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from brittle.attacks.losses import negative_margin
from brittle.attacks.plans import Stages, each_radius_alone, every_search, side_by_side, sweep
from brittle.attacks.search import Plan, Problem, Result, Results, Search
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
    start: Tensor  # where the plan asks the search to begin, or else `clean`
    eps: Tensor  # infinite for a minimization attack
    label: Tensor  # or the target, if the attack is targeted
    seed: Tensor
    image_seed: Tensor  # the same in every study, so that a random model's judge draws alike
    attempt: Tensor  # counts from 0; see `IterativeAttack.attempts`
    target: Tensor  # a class that the plan asks the search to aim at, or -1
    steps: Tensor  # how many the plan asks for, or 0 for the attack's own number
    is_largest_eps: Tensor
    has_start: Tensor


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

    def logits_and_gradient(self, pixels: Tensor, loss: Loss) -> tuple[Tensor, LossGradient]:
        """The same, after the logits that the loss was taken of."""

    def class_gradients(self, pixels: Tensor, classes: Tensor | int, reach: float) -> LossGradient:
        """The logit of each of row × k `classes` less the label's, and the gradient of each.

        They share one forward pass. A gradient may be left as zeros in a fooled row, and for a
        class that is more than `reach` times as far behind as the nearest.

        Given a number k, it returns that difference for every class, and the gradients of the
        `top_other_classes` among those differences.
        """

    def behind_cut(self, pixels: Tensor) -> Tensor:
        """What the first layer is given, if the model has tiles. It counts as a query."""

    def gradient_behind_cut(
        self, pixels: Tensor, loss: Loss
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The logits, the loss, what the first layer is given, and the loss's gradient there."""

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
    accepts_tuned_copy: ClassVar[bool] = True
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

    def plan(self, problem: Problem) -> Plan[Results]:
        """Yield the searches that one image needs, and return a result for each radius tried."""
        if problem.random_model:  # then even the radius 0 has an accuracy to measure
            as_it_is = {"": Unchanged.judging(self.criterion)}
            return side_by_side(
                {
                    eps: self.on_a_random_model(problem, eps)
                    if eps
                    else every_search(as_it_is, problem, eps)
                    for eps in problem.open_radii()
                }
            )
        stages = stages_of(self, problem.name)
        return sweep(stages, problem) if problem.stop_early else each_radius_alone(stages, problem)

    def on_a_random_model(self, problem: Problem, eps: float) -> Plan[Result]:
        return every_search(stages_of(self, problem.name, random_model=True), problem, eps)

    def for_images(self, shape: Sequence[int], radii: Sequence[float]) -> Self:
        """The attack with any setting that depends on the images' shape filled in and checked."""
        return self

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
    """Makes its examples in one go, and has each radius judged on its own."""


S = TypeVar("S", bound=State)


class IterativeAttack(Attack, Generic[S]):
    """Searches step by step. Its subclasses are the two families below."""

    # Whether `batch.start` is where its search at the next smaller radius ended.
    warm_starts: ClassVar[bool] = False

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
        return batch.start

    def most_queries(self, batch: Batch) -> Tensor:
        return batch.steps.where(batch.steps > 0, self.queries)

    def start(self, model: Oracle, batch: Batch) -> RandomSearchState:
        pixels = self.first_point(batch)
        loss = self.negative_margin(model.query(pixels).logits, batch.label)
        return RandomSearchState(pixels, torch.zeros_like(batch.label), loss)


class MinimizationAttack(IterativeAttack[S]):
    """Looks for the least distance. Its result is the closest fooling point that it asked about."""

    def plan(self, problem: Problem) -> Plan[Results]:
        (result,) = yield [Search(self, stop_early=False)]
        return {math.inf: result}


class Cascade(Attack):
    """Runs attacks in turn, each on the images that those before it didn't break."""

    @abstractmethod
    def stages(self) -> dict[str, IterativeAttack[Any]]: ...

    def stages_for_a_random_model(self) -> dict[str, IterativeAttack[Any]]:
        return self.stages()


def stages_of(attack: Attack, name: str, random_model: bool = False) -> Stages:
    """A cascade's stages, or else the attack itself under this name."""
    if isinstance(attack, Cascade):
        return attack.stages_for_a_random_model() if random_model else attack.stages()
    return {name: cast("IterativeAttack[Any]", attack)}


class OneStep(FixedEpsilonAttack[S]):
    """Does all its work as it starts."""

    def passes(self) -> float:
        return 1

    def step(self, model: Oracle, batch: Batch, state: S) -> Tensor:
        return torch.ones_like(batch.is_largest_eps)


class Unchanged(OneStep[State], Targetable):
    """Has the judge see the image as it is."""

    accepts_tuned_copy = False

    @classmethod
    def judging(cls, criterion: Criterion) -> Self:
        return cls(target="given" if criterion is TARGETED else "")

    def start(self, model: Oracle, batch: Batch) -> State:
        return State(batch.clean, torch.zeros_like(batch.label))
