"""The paper's Figure 1: PGD's accuracy for each class."""

from dataclasses import replace
from typing import Any

from brittle.attacks.pgd import PGD
from brittle.plan import Measurement
from brittle.radii import Norm
from brittle.settings import Settings
from brittle.studies.attack import AttackStudy


class ClasswiseStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("classwise", PGD)

    @property
    def summary(self) -> str:
        return "PGD's accuracy for each class, and how alike the models' weak classes are."

    @property
    def radii(self) -> dict[Norm, str]:
        return {"linf": "0.3/255", "l2": "0.25"}

    def measurement(self, run: Settings, own: dict[str, Any]) -> Measurement:
        plain = super().measurement(run, own)
        changes = {"kind": "classwise", "title": "PGD by class", "method": self.summary}
        return replace(plain, about=plain.about.model_copy(update=changes))
