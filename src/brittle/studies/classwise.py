"""The paper's Figure 1: PGD's accuracy for each class."""

from brittle.attacks.basic_pgd import BasicPGD
from brittle.config.settings import Settings
from brittle.core.errors import BrittleError
from brittle.data.source import Source
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.measurement import Measurement


class ClasswiseStudy(AttackStudy):
    grows = False

    def __init__(self) -> None:
        super().__init__("classwise", BasicPGD)
        self.summary = "PGD's accuracy for each class, and how alike the models' weak classes are."
        self.radii = {"linf": "0.3/255", "l2": "0.25"}
        self.takes_a_target = False

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        (pgd,) = super().measurements(config)
        pgd.description.kind, pgd.description.title = "classwise", "PGD by class"
        pgd.description.method = self.summary
        return [pgd]

    def check_source(self, source: Source, settings: Settings) -> None:
        if not source.labelled:
            raise BrittleError(
                "The classwise study needs labelled images, and these have no labels."
            )
