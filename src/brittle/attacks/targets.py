"""The rules by which a targeted attack chooses each image's class."""

from collections.abc import Sequence

import torch
from torch import Tensor

from brittle.core.seeding import keyed_seed

RANDOM, BY_LOGITS = "random", ("runner-up", "least-likely")


def random_target(image: str, label: int | None, outputs: Sequence[int], seed: int) -> int:
    """Any output but the label. `outputs` are in an order that all the run's models share."""
    first, step = divmod(keyed_seed(seed, "target", image), len(outputs) - 1)
    if outputs[first % len(outputs)] == label:
        first += 1 + step
    return outputs[first % len(outputs)]


def targets_by_logits(logits: Tensor, labels: Tensor, rule: str) -> list[int]:
    scores = logits if rule == "runner-up" else -logits
    scores = scores.where(logits.isfinite(), -torch.inf)  # a masked class can't be reached
    return scores.scatter(1, labels[:, None], -torch.inf).argmax(1).tolist()
