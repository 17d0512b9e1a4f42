"""How many bits of an integer image are in use: a 16-bit file often holds 12-bit data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brittle.core.errors import BrittleError

USUAL_BITS = (1, 8, 10, 12, 14, 16)


@dataclass
class Depth:
    """One depth for a whole set, since a dark image must stay darker than the others."""

    bits: int = 16
    brightest: float | None = None  # the highest level met so far
    declared: int | None = None  # the last depth that a file has declared

    def shares(self, levels: NDArray[Any], declared: int | None = None) -> NDArray[np.float32]:
        """The levels from 0 to 1. A depth that the file has `declared` wins over the set's."""
        bits = declared or self.bits
        low, high = float(levels.min()), float(levels.max())
        if low < 0:
            raise ValueError("it has negative pixels, and no set range")
        if high >= 2**bits:
            hint = " (--bit-depth)" if bits < 16 else ""
            raise ValueError(f"its pixels go beyond {bits} bits{hint}")
        if declared:
            self.declared = declared
        else:
            self.brightest = max(high, self.brightest or 0)
        return levels.astype(np.float32) / np.float32(2**bits - 1)

    def settle(self, is_array: bool) -> None:
        """Take the depth that the levels met leave no doubt of, or ask for it."""
        brightest = self.brightest or 0
        least = next(bits for bits in USUAL_BITS if brightest < 2**bits)
        # An array's type declares no range, so one that runs to 1 or nearly to 255 is plain.
        if least < 16 and not (is_array and least <= 8 and brightest >= 2 ** (least - 1)):
            raise BrittleError(
                f"The images aren't stored in 8 bits, and the brightest pixel found is "
                f"{brightest:g}, so it isn't plain which value is white. Give the one that your "
                f"models were trained with: --bit-depth {least} for {2**least - 1}, or "
                "--bit-depth 16 for 65535."
            )
        self.bits = least
