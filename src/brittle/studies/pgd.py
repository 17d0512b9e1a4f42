"""The PGD study. Quick PGD takes the same settings, and is recorded under a name of its own."""

from brittle.attacks.pgd import PGD
from brittle.attacks.quick_pgd import QuickPGD
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.measurement import Measurement

QUICK = "pgd_quick"


class PGDStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("pgd", PGD)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        if self.configure(config)[0].quick:
            return AttackStudy("pgd", QuickPGD, QUICK, "Quick PGD").measurements(config)
        return super().measurements(config)
