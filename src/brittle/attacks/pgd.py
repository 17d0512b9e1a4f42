"""Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018."""

from typing import Any, ClassVar

from pydantic import Field, ValidationInfo, field_validator

from brittle.attacks.basic_pgd import BasicPGD


class PGD(BasicPGD):
    """Many small steps up the gradient of the loss, each projected into the radius."""

    paper: ClassVar[dict[str, Any]] = {**BasicPGD.paper, "quick": False}

    # With this, `QuickPGD` runs in its place.
    quick: bool = Field(False, description="long steps, warm starts, and leaving a hopeless radius")
    restarts: int = Field(1, gt=0, description="runs in all; the later ones start at random")

    @field_validator("quick")
    @classmethod
    def _has_its_own_steps(cls, quick: bool, others: ValidationInfo) -> bool:
        if quick and (others.data.get("step_size") or others.data.get("loss", "ce") != "ce"):
            raise ValueError("quick PGD has its own step size and loss")
        return quick

    def passes(self) -> float:
        return self.restarts * super().passes()

    def attempts(self, classes: int) -> int:
        return self.restarts
