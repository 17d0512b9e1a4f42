"""Draws from a random model, keyed so that each image's are its own and a run repeats."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from brittle.core.generators import fixed_randomness, randomness_restored, seed_all

LEAST_JUDGED = 16  # draws behind each score
PIXELS_AT_ONCE = 8 * 224 * 224
TRIAL_COPIES = 7


class Draws(NamedTuple):
    per_query: int  # for each gradient or query
    together: int  # how many of them one batch can hold

    @property
    def judged(self) -> int:
        return max(self.per_query, LEAST_JUDGED)

    def logits(
        self, model: Callable[[Tensor], Tensor], pixels: Tensor, seeds: Sequence[int], count: int
    ) -> Tensor:
        """Row × draw × class."""
        sizes = [min(self.together, count - done) for done in range(0, count, self.together)]
        rows = []
        with randomness_restored(pixels.device):
            for image, seed in zip(pixels.split(1), seeds, strict=True):
                seed_all(seed, pixels.device)
                rows.append(torch.cat([model(image.repeat(size, 1, 1, 1)) for size in sizes]))
        return torch.stack(rows)


def plan_draws(model: nn.Module, image: Tensor, count: int) -> Draws:
    """Copies of an image can share a batch, unless the model draws anything once for a batch."""
    with fixed_randomness(image.device), torch.no_grad():
        with _SharedDraws() as watch:
            model(image.repeat(TRIAL_COPIES, 1, 1, 1))
        after = random.random(), np.random.random()
        seed_all(0, image.device)
        shared = watch.found or after != (random.random(), np.random.random())
    return Draws(count, 1 if shared else max(1, PIXELS_AT_ONCE // image[0, 0].numel()))


class _SharedDraws(TorchDispatchMode):
    found = False

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        before = torch.default_generator.get_state()
        result = operation(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operation.tags and isinstance(result, Tensor):
            drew = not result.is_cpu or not before.equal(torch.default_generator.get_state())
            self.found |= drew and result.shape[:1] != (TRIAL_COPIES,)
        return result
