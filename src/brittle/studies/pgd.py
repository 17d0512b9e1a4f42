"""The PGD study. Full and quick PGD can share a folder, where the quick one is `pgd_quick`."""

from brittle.attacks.quick_pgd import QuickPGD
from brittle.store.merging import rename_study
from brittle.studies.attack import AttackMeasurement, AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.context import RunContext
from brittle.studies.measurement import Measurement

QUICK, QUICK_TITLE = "pgd_quick", "Quick PGD"


class PGDStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("pgd", QuickPGD)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        (pgd,) = super().measurements(config)
        stored, quick = config.stored.get(pgd.about.key), pgd.about.settings["quick"]
        if stored is None or stored.settings["quick"] == quick:
            return [pgd]
        if quick:
            return AttackStudy("pgd", QuickPGD, QUICK, QUICK_TITLE).measurements(config)
        (pgd,) = super().measurements(config._replace(stored={}))
        return [AfterQuick(**vars(pgd))]


class AfterQuick(AttackMeasurement):
    def make_room(self, context: RunContext) -> None:
        stored = context.stored.pop(self.about.key)
        quick = rename_study(context.store, stored, QUICK, QUICK_TITLE, reused_by="strong")
        context.stored[quick.key] = quick
