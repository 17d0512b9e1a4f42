"""A model on its device, with the optimised copies that attacks search on."""

import gc
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from brittle.attacks.base import Attack
from brittle.core.errors import is_out_of_memory
from brittle.core.records import Precision, SearchPrecision
from brittle.data.source import Item
from brittle.engine.fast import Compiled, Halved, InTF32
from brittle.engine.tuning import Tuned, same_function, tune
from brittle.engine.wrappers import LogOf, WithSurrogate, are_probabilities
from brittle.models.classifier import Classifier
from brittle.models.draws import plan_draws

logger = logging.getLogger(__name__)

GPU_SYNC_EVERY = 4
HALF_SLACK = 100  # enough to tell rounding from a copy that overflowed
Read = Callable[[Sequence[Item]], list[Tensor]]  # gives these images' pixels


def probe_pixels(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Two fixed images of noise."""
    return torch.rand((2, *shape), generator=torch.Generator().manual_seed(0)).to(device)


@dataclass
class ModelRunner:
    exact: Classifier
    read: Read
    shape: tuple[int, ...]
    device: torch.device
    batch_size: int
    _fast: dict[tuple[Precision, bool], nn.Module | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.exact.to(self.device)
        if (count := self.exact.checkpoint.draws) and not self.exact.draws:
            image = probe_pixels(self.shape, self.device)[:1]
            self.exact.draws = plan_draws(self.exact, image, count)

    @cached_property
    def probe_logits(self) -> Tensor:
        with torch.no_grad():
            logits: Tensor = self.exact(probe_pixels(self.shape, self.device))
        return logits

    @property
    def outputs(self) -> int:
        return self.probe_logits.shape[1]

    @cached_property
    def gives_probabilities(self) -> bool:
        return are_probabilities(self.probe_logits)

    @cached_property
    def plain(self) -> nn.Module:
        """The exact model, with any final softmax undone, and any surrogate's gradient."""
        model = LogOf(self.exact).eval() if self.gives_probabilities else self.exact
        if (surrogate := self.exact.surrogate) is None:
            return model
        with torch.no_grad():
            outputs = surrogate(probe_pixels(self.shape, self.device))
        standing_in = LogOf(surrogate) if are_probabilities(outputs) else surrogate
        return WithSurrogate(model, standing_in).eval()

    @property
    def has_copies(self) -> bool:
        """False if the model is random or has a surrogate, since no copy can then be checked."""
        return not (self.exact.draws or self.exact.checkpoint.surrogate)

    @cached_property
    def tuned(self) -> Tuned:
        tuned = tune(self.plain, probe_pixels(self.shape, self.device))
        logger.info("The search copy of %s: %s", self.exact.name, tuned.description)
        return tuned

    @cached_property
    def in_tf32(self) -> nn.Module:
        return InTF32(self.tuned.model)

    @property
    def search(self) -> str:
        """A description of the optimised copy, or nothing if no search has needed one."""
        return self.tuned.description if "tuned" in vars(self) else ""

    def fast(self, precision: Precision, compiled: bool) -> nn.Module | None:
        """A copy in this precision, or None if the model can't be converted or compiled."""
        if (precision, compiled) not in self._fast:
            self._fast[precision, compiled] = self._make_fast(precision, compiled)
            if self._fast[precision, compiled] is None:
                how = f"{precision}, compiled" if compiled else precision
                logger.info("%s can't run in %s, and goes without", self.exact.name, how)
        return self._fast[precision, compiled]

    def _make_fast(self, precision: Precision, compiled: bool) -> nn.Module | None:
        probe, model = probe_pixels(self.shape, self.device), self.tuned.model
        try:
            if not compiled:
                if precision == "fp32":
                    return model
                halved = Halved(model, precision)
                return halved if same_function(model, halved, probe, HALF_SLACK) else None
            if (eager := self.fast(precision, False)) is None:
                return None
            model = Compiled(eager, self.batch_size)
            slack = 1 if precision == "fp32" else HALF_SLACK
            batches = (probe[torch.arange(size) % 2] for size in model.sizes)
            return model if all(same_function(eager, model, b, slack) for b in batches) else None
        except Exception as error:  # a model's own code, and the compiler, raise all kinds
            if is_out_of_memory(error):
                raise
            return None

    def search_model(
        self, mode: SearchPrecision, attack: Attack, eps: float, tuned: bool
    ) -> nn.Module:
        """The fastest copy that this attack may search on at this radius."""
        if not (tuned and self.has_copies):
            return self.plain
        halved = eps >= mode.least_radius.get(attack.norm, math.inf)
        if attack.tolerates_half and (halved or mode.compiled):
            precision = mode.precision if halved else "fp32"
            return self.fast(precision, mode.compiled) or self.tuned.model
        tolerant = attack.tolerates_half or attack.tolerates_tf32
        if tolerant and eps >= mode.tf32_radius.get(attack.norm, math.inf):
            return self.in_tf32
        return self.tuned.model

    def should_retry_in_fp32(self, model: nn.Module, erred: bool, zero_gradient: bool) -> bool:
        """True if the optimised copy may have caused this NaN, rejection or zero gradient."""
        lowered = model is not self.plain and model is not self.tuned.model
        if retry := (erred and model is not self.plain) or (zero_gradient and lowered):
            logger.info("A search on %s's copy failed, and runs again in fp32", self.exact.name)
        return retry

    @property
    def sync_every(self) -> int:
        """How many steps run between two reads of the results. Each read stalls a GPU."""
        return 1 if self.device.type == "cpu" else GPU_SYNC_EVERY

    def halve_batch(self) -> None:
        self.batch_size //= 2
        self._fast.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def pixels(self, items: Sequence[Item]) -> Tensor:
        return torch.stack(self.read(items)).to(self.device)
