"""Reads --norm and --eps, which may name several norms, each with its own radii."""

import re
from collections.abc import Mapping
from typing import Any

from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.radii import NORMS


def is_auto(eps: Any) -> bool:
    written = eps if isinstance(eps, list | tuple) else [eps]
    return [str(part).strip().casefold() for part in written] == ["auto"]


def threat_settings(norm: Any, eps: Any) -> dict[str, Any]:
    """The values of `norm`, `eps` and `threats` in `Settings`."""
    named = _by_norm(eps)
    listed = norm if isinstance(norm, list | tuple) else str(norm or "").split(",")
    norms = list(dict.fromkeys(filter(None, [*(str(n).strip() for n in listed), *named])))
    if len(norms) < 2 and not named:
        return {"norm": norms[0]} if norms else {}
    for name in norms:
        if name not in NORMS:
            raise BrittleError(f"There is no norm {name!r}.{did_you_mean(name, NORMS)}")
    if not (named or eps is None or is_auto(eps)):
        raise BrittleError(
            "With several norms, say which radii are in which, as in --eps linf=4/255,8/255,l2=0.5."
        )
    radii = {name: named.get(name) if named or NORMS[name].meaning else eps for name in norms}
    return {"norm": norms[0], "eps": radii[norms[0]], "threats": radii if len(radii) > 1 else {}}


def _by_norm(eps: Any) -> dict[str, Any]:
    """Read a table, or text such as linf=4/255,8/255,l2=0.5. Plain radii give nothing."""
    if isinstance(eps, Mapping):
        return {str(norm): radii for norm, radii in eps.items()}
    text = ",".join(map(str, eps)) if isinstance(eps, list | tuple) else eps
    if not (isinstance(text, str) and "=" in text):
        return {}
    before, *parts = re.split(r"(\w+)\s*=", text)
    if before.strip(", "):
        raise BrittleError(f"In --eps {text}, name the norm of {before.strip(', ')} too.")
    found: dict[str, Any] = {}
    for norm, radii in zip(parts[::2], parts[1::2], strict=True):
        found[norm] = f"{found.get(norm, '')},{radii}".strip(",; ")
    return found
