"""Goodfellow, Shlens and Szegedy, "Explaining and Harnessing Adversarial Examples", 2015."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import Batch, Oracle, SingleStepAttack, Targetable
from brittle.attacks.losses import cross_entropy, log_odds


class FGSM(SingleStepAttack, Targetable):
    """One step of the whole radius, up the gradient of the cross-entropy."""

    title = "FGSM"
    paper: ClassVar[dict[str, Any]] = {"stable_loss": False}

    stable_loss: bool = Field(True, description="use the form of the loss that can't saturate")

    def passes(self) -> float:
        return 2

    def propose(self, model: Oracle, batch: Batch, radii: Sequence[float]) -> Iterator[Tensor]:
        result = model.gradient(batch.clean, log_odds if self.stable_loss else cross_entropy)
        for radius in radii:
            eps = torch.full_like(batch.eps, radius)
            yield self.threat.steepest(result.gradient, batch.clean, eps)
