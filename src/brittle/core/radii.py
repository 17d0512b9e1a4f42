"""Radii as people write them (8/255) and as the engine needs them (pixel units)."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from brittle.core import limits
from brittle.core.errors import BrittleError


class Units(NamedTuple):
    """How distances in one norm are written and compared."""

    title: str
    scale: int  # distances are written as a fraction with this denominator
    radii: str  # the default ones
    round_radii: str  # those that --eps auto chooses from
    to_l2: float  # times the number of pixel values to this power, a distance is about its L2 one
    meaning: str = ""  # of a radius, if the threat is no norm's ball
    largest: float = limits.RADIUS


NORMS = {
    "linf": Units(
        "L∞",
        255,
        "0.1/255,0.3/255,0.5/255,1/255,3/255",
        "0.02/255,0.05/255,0.1/255,0.2/255,0.5/255,1/255,2/255,4/255,8/255,16/255,"
        "0.1,0.2,0.3,0.4,0.5",
        0.5,
    ),
    "l2": Units(
        "L2",
        1,
        "0.1,0.25,0.5,1,3",
        "0.001,0.002,0.005,0.01,0.02,0.05,0.1,0.25,0.5,1,2,3,5,10,20,50",
        0,
    ),
    "l1": Units(
        "L1",
        1,
        "2,5,12,30,75",
        "0.001,0.002,0.005,0.01,0.02,0.05,0.1,0.2,0.5,1,2,5,10,20,50,100,255,500,1000",
        0,
    ),
    "l0": Units("L0", 1, "1,2,5,20,50", "1,2,3,5,10,20,50,100,200,500,1000", 0),
    "patch": Units("Patch", 1, "0.02,0.05", "", 0, "Share of the image that the patch covers", 1),
    "spatial": Units("Spatial", 1, "30", "", 0, "Rotation, in degrees", 180),
}


def _known(norm: str) -> str:
    if norm not in NORMS:
        raise ValueError(f"it should be {' or '.join(map(repr, NORMS))}")
    return norm


Norm = Annotated[str, AfterValidator(_known)]


def parse_radii(written: Any, norm: Norm) -> tuple[float, ...]:
    """Ascending, distinct radii from a number, a comma-separated string or a list of either."""
    written = written.tolist() if hasattr(written, "tolist") else written
    if isinstance(written, str):
        written = [part for part in written.split(",") if part.strip()]
    parts = list(written) if isinstance(written, Iterable) else [written]
    if not parts:
        raise BrittleError("The list of radii is empty. Give at least one, such as 1/255.")
    if len(parts) > limits.RADII:
        raise BrittleError(f"There are {len(parts)} radii, and the limit is {limits.RADII}.")
    texts = [str(part).strip() for part in parts]
    radii = [_parse_radius(text, norm) for text in texts]
    bare = (radius for text, radius in zip(texts, radii, strict=True) if "/" not in text)
    if texts[-1].endswith("/255") and any(radius >= 0.1 > radii[-1] for radius in bare):
        raise BrittleError(
            f"In {','.join(texts)}, only the last radius is divided by 255. Write /255 after each "
            "one that needs it, or list them in ascending order."
        )
    return tuple(sorted(set(radii)))


def fraction(written: Any) -> float:
    """Read a number such as 0.5 or 2/255. Anything else gives NaN."""
    top, slash, bottom = str(written).partition("/")
    try:
        return float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        return math.nan


def _parse_radius(text: str, norm: Norm) -> float:
    radius = fraction(text)
    if not 0 <= radius < math.inf:
        raise BrittleError(
            f"{text!r} is not a radius. Write a number from 0 up, like 0.01 or 8/255."
        )
    # A bare 1 is 1/255 mistyped far more often than it is a wish for no bound at all.
    if NORMS[norm].scale == 255 and (radius > 1 or (radius == 1 and "/" not in text)):
        raise BrittleError(
            f"An {NORMS[norm].title} radius of {text} spans the whole pixel range, which is 0 to "
            f"1. Did you mean {radius:g}/255?"
        )
    if norm == "l0" and not radius.is_integer():
        raise BrittleError(f"An L0 radius counts pixels, so it can't be {text}.")
    if (units := NORMS[norm]).meaning and radius > units.largest:
        raise BrittleError(
            f"A {norm} radius is the {units.meaning.lower()}, so {units.largest:g} at most, "
            f"and not {text}."
        )
    if radius > limits.RADIUS:
        raise BrittleError(f"A radius of {text} is larger than any image. Pixels run from 0 to 1.")
    return radius


def format_radius(radius: float, norm: str) -> str:
    levels = radius * (scale := NORMS[norm].scale)
    whole = math.isclose(levels, round(levels, 2 if levels < 2 else 0), rel_tol=1e-6)
    is_decimal = math.isclose(radius, round(radius, 3), rel_tol=1e-6)  # 0.2 is also 51/255
    return f"{levels:.6g}/{scale}" if scale > 1 and whole and not is_decimal else f"{radius:.6g}"


def format_distance(distance: float, norm: str) -> str:
    if not math.isfinite(distance):
        return "unknown" if math.isnan(distance) else "∞" if distance > 0 else "-∞"
    scale = NORMS[norm].scale
    return f"{scale * distance:.3g}/{scale}" if scale > 1 else f"{distance:.3g}"
