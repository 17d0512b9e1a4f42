"""How many bits of an integer image are in use: a 16-bit file often holds 12-bit data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

    def fit(self) -> list[str]:
        """Take the least usual depth that holds every level met, and return a note of it."""
        self.bits = next(bits for bits in USUAL_BITS if (self.brightest or 0) < 2**bits)
        note = (
            f"The brightest pixel found is {self.brightest:g}, so the images are read as "
            f"{self.bits}-bit, with {2**self.bits - 1} as white. --bit-depth sets another range."
        )
        return [note] if self.bits < 16 else []
