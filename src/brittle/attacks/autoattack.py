"""Croce and Hein, "Reliable Evaluation of Adversarial Robustness", 2020: the standard version."""

from typing import Any

from pydantic import Field

from brittle.attacks.apgd import APGD
from brittle.attacks.base import BENCHMARK_RADII, Cascade, IterativeAttack
from brittle.attacks.fab import TargetedFAB
from brittle.attacks.square import Square


class AutoAttack(Cascade):
    """APGD-CE, APGD-T, FAB-T and Square, each on the images that are still right.

    No more classes are aimed at than there are. With fewer than four, APGD-T's DLR loss is
    undefined, and the target's logit less the label's takes its place.
    """

    title = "AutoAttack"
    radii = BENCHMARK_RADII

    steps: int = Field(100, gt=0, description="steps of each APGD and FAB run")
    targets: int = Field(9, gt=0, description="the most classes that APGD-T and FAB-T aim at")
    queries: int = Field(5000, gt=0, description="Square's proposals")

    def passes(self) -> float:
        # A guess that one image in ten goes through every stage.
        return 0.1 * sum(stage.passes() for stage in self.stages().values())

    def stages(self) -> dict[str, IterativeAttack[Any]]:
        return {
            "apgd-ce": self._apgd(),
            "apgd-t": self._apgd(targets=self.targets),
            "fab-t": TargetedFAB(norm=self.norm, steps=self.steps, targets=self.targets),
            "square": Square(norm=self.norm, queries=1 + self.queries, fixed_schedule=True),
        }

    def stages_for_a_random_model(self) -> dict[str, IterativeAttack[Any]]:
        """Its "rand" version."""
        return {"apgd-ce": self._apgd(), "apgd-dlr": self._apgd(loss="dlr")}

    def _apgd(self, **settings: Any) -> APGD:
        return APGD(norm=self.norm, steps=self.steps, **settings)
