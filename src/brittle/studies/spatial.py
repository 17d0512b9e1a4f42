"""The spatial study, and its control for the black fill that a move leaves."""

from typing import Any

from brittle.attacks.spatial import FillControl, SpatialGrid
from brittle.studies.attack import AttackStudy
from brittle.studies.base import StudyConfig
from brittle.studies.measurement import Measurement

FILL = "spatial_fill"


class SpatialStudy(AttackStudy):
    def __init__(self) -> None:
        super().__init__("spatial", SpatialGrid)

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        (grid,) = super().measurements(config)
        settings = grid.description.settings
        corners: dict[str, Any] = {key: min(2, settings[key]) for key in ("rotations", "shifts")}
        (fill,) = AttackStudy("spatial", FillControl, FILL, **corners).measurements(config)
        fill.description.view["control"] = True
        fill.description.method = (
            f"{FillControl.__doc__} It is a control: what it costs, the spatial attack owes to "
            "the fill rather than to the move. It doesn't count in the worst case."
        )
        return [grid, fill]
