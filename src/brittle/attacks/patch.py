"""The attack with a visible square: gradient searches, and then random search."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pydantic import Field

from brittle.attacks.base import Cascade, IterativeAttack, Targetable
from brittle.attacks.patch_pgd import PatchPGD
from brittle.attacks.patch_rs import PatchRS
from brittle.core.errors import BrittleError
from brittle.core.radii import NORMS, Norm
from brittle.threats.base import ThreatModel
from brittle.threats.patch import PATCH


class PatchAttack(Cascade, Targetable):
    """Fits a square by its gradient at several places, and then searches at random."""

    title = "Patch"
    revision = 2
    radii: ClassVar[dict[Norm, str]] = {"patch": NORMS["patch"].radii}

    norm: Norm = "patch"
    steps: int = Field(20, gt=1, description="gradient steps at each place")
    places: int = Field(10, gt=0, description="three by the gradient, and the others at random")
    queries: int = Field(500, gt=1, description="of random search, where those find nothing")

    @property
    def threat_model(self) -> ThreatModel:
        return PATCH

    def for_images(self, shape: Sequence[int], radii: Sequence[float]) -> Self:
        _, height, width = shape
        for share in radii:
            if 0 < share * height * width < 1 - 1e-6:
                least = math.ceil(1e4 / (height * width)) / 1e4
                raise BrittleError(
                    f"A patch of {share:g} of a {height} × {width} image is less than a pixel. "
                    f"Give the patch an eps of {least:g} or more."
                )
        return self

    def passes(self) -> float:
        return sum(stage.passes() for stage in self.stages().values()) / 2

    def stages(self) -> dict[str, IterativeAttack[Any]]:
        return {
            "patch": PatchPGD(target=self.target, steps=self.steps, places=self.places),
            "patch-rs": PatchRS(target=self.target, queries=self.queries),
        }

    def stages_for_a_random_model(self) -> dict[str, IterativeAttack[Any]]:
        """Without random search, whose every proposal would need many draws."""
        return {"patch": self.stages()["patch"]}
