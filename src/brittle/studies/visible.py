"""The patch and spatial studies, whose threats are no norm's ball."""

import math
from dataclasses import dataclass
from typing import Any, Self

from brittle.attacks.patch import PatchAttack
from brittle.attacks.spatial import FillControl, SpatialGrid
from brittle.core.errors import BrittleError
from brittle.studies.attack import AttackMeasurement, AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.measurement import Measurement, Shape

FILL = "spatial_fill"
USUAL_SHIFT = 3 / 28  # of the short side: 3 pixels on MNIST and CIFAR-10, and 24 on ImageNet


class PatchStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("patch", PatchAttack)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        (patch,) = super().measurements(config)
        return [PatchMeasurement(**vars(patch))]


class PatchMeasurement(AttackMeasurement):
    def set_shape(self, shape: Shape) -> None:
        _, height, width = shape
        for share in self.about.radii:
            if 0 < share * height * width < 1 - 1e-6:
                least = math.ceil(1e4 / (height * width)) / 1e4
                raise BrittleError(
                    f"A patch of {share:g} of a {height} × {width} image is less than a pixel. "
                    f"Give patch.eps={least:g} or more."
                )


class SpatialStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("spatial", SpatialGrid)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        grid = SpatialMeasurement.of(AttackStudy("spatial", SpatialGrid), config)
        settings = grid.about.settings
        corners: dict[str, Any] = {key: min(2, settings[key]) for key in ("rotations", "shifts")}
        fill = SpatialMeasurement.of(AttackStudy("spatial", FillControl, FILL, **corners), config)
        fill.about.view["control"] = True
        fill.about.method = (
            f"{FillControl.__doc__} It is a control: what it costs, the spatial attack owes to "
            "the fill rather than to the move. It doesn't count in the worst case."
        )
        return [grid, fill]


@dataclass(kw_only=True)
class SpatialMeasurement(AttackMeasurement):
    study: AttackStudy
    config: StudyConfig

    @classmethod
    def of(cls, study: AttackStudy, config: StudyConfig) -> Self:
        (measurement,) = study.measurements(config)
        return cls(**vars(measurement), study=study, config=config)

    def set_shape(self, shape: Shape) -> None:
        if self.about.settings["shift"] < 0:
            options = self.config.options | {"shift": max(1, round(USUAL_SHIFT * min(shape[1:])))}
            (shifted,) = self.study.measurements(self.config._replace(options=options))
            self.about.settings, self.run = shifted.about.settings, shifted.run
