"""Radii as people write them (8/255) and as the engine needs them (pixel units)."""

import math
import re
from collections.abc import Iterable
from typing import Any, Literal

from brittle.errors import BrittleError

Norm = Literal["linf", "l2"]
NORM_NAMES = {"linf": "L∞", "l2": "L2"}


def parse_radii(written: Any, norm: Norm) -> tuple[float, ...]:
    """Ascending, distinct radii from a number, a comma-separated string or a list of either."""
    if isinstance(written, str):
        # "0,5/255" would pass as the radii 0 and 5/255, ten times what was meant.
        if re.search(r"(?<![\d./])0,\d+(/|$)", written):
            raise BrittleError(
                f"In {written!r}, is the comma after 0 a decimal comma? Write a decimal as 0.5, "
                "and a radius of zero in a list as 0.0."
            )
        written = [part for part in written.split(",") if part.strip()]
    parts = list(written) if isinstance(written, Iterable) else [written]
    if not parts:
        raise BrittleError("The list of radii is empty. Give at least one, such as 1/255.")
    return tuple(sorted({_parse_radius(str(part).strip(), norm) for part in parts}))


def _parse_radius(text: str, norm: Norm) -> float:
    top, slash, bottom = text.partition("/")
    try:
        radius = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        radius = math.nan
    if not 0 <= radius < math.inf:
        raise BrittleError(
            f"{text!r} is not a radius. Write a number from 0 up, like 0.01 or 8/255."
        )
    # A bare 1 is 1/255 mistyped far more often than it is a wish for no bound at all.
    if norm == "linf" and (radius > 1 or (radius == 1 and not slash)):
        raise BrittleError(
            f"An L∞ radius of {text} spans the whole pixel range, which is 0 to 1. "
            f"Did you mean {radius:g}/255?"
        )
    return radius


def format_radius(radius: float, norm: str) -> str:
    levels = radius * 255
    whole = math.isclose(levels, round(levels, 2 if levels < 2 else 0), rel_tol=1e-6)
    return f"{levels:.6g}/255" if norm == "linf" and radius and whole else f"{radius:.6g}"
