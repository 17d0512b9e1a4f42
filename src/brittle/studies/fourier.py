"""Yin et al.'s heat map: the error when one frequency is added to each image."""

import math
from dataclasses import dataclass

from pydantic import Field

from brittle.config.options import Options
from brittle.core.records import Description
from brittle.distortions.frequency import with_wave
from brittle.studies.base import Study, StudyConfig
from brittle.studies.measurement import Measurement, Shape, ShapedConditions
from brittle.studies.perturbed import Distortion


class FourierOptions(Options):
    grid: int = Field(9, gt=1, description="frequencies along a side of the map; made odd")
    reach: float = Field(
        1.0, gt=0, le=1, description="the share of the spectrum that the map spans"
    )
    strength: float = Field(
        0, ge=0, description="the wave's L2 norm in each channel; 0 is 15.7 at 224 px, scaled"
    )


class FourierStudy(Study):
    summary = "The error when a wave of one frequency is added, as a heat map."
    options = FourierOptions

    def measurements(self, config: StudyConfig) -> list[Measurement]:
        options = FourierOptions.read(config.options, "fourier.")
        description = Description(
            study="fourier", kind="fourier", title="Fourier sensitivity", method=""
        )
        return [Waves(description=description, passes=options.grid**2 / 2, options=options)]


@dataclass(kw_only=True)
class Waves(ShapedConditions):
    options: FourierOptions

    def set_shape(self, shape: Shape) -> None:
        options, (_, height, width) = self.options, shape
        strength = options.strength or 15.7 * math.sqrt(height * width) / 224
        half = options.grid // 2
        shares = [k / half * options.reach for k in range(-half, half + 1)]
        downs, acrosses = (_cycles(shares, side) for side in (height, width))
        conditions = {
            f"{down},{across}": _wave(down, across, strength)
            for down in downs
            for across in acrosses
            if (down, across) >= (0, 0)  # the other half are the same frequencies
        }
        self.description.method = (
            f"Each cell adds one wave, of L2 norm {strength:.3g} a channel, to every image. "
            "Low frequencies are in the middle, and bright cells are those that hurt the model."
        )
        self.description.settings |= {**options.model_dump(), "strength": strength}
        self.use(conditions)


def _cycles(shares: list[float], side: int) -> list[int]:
    return sorted({round(share * ((side - 1) // 2)) for share in shares})


def _wave(down: int, across: int, strength: float) -> Distortion:
    return lambda _items, pixels, seeds: with_wave(pixels, down, across, strength, seeds)
