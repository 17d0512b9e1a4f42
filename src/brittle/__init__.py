"""Which of these image classifiers breaks first, and how sure are we?"""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from brittle.core.errors import BrittleError

if TYPE_CHECKING:
    from brittle.api import Results, compare, load
    from brittle.attacks.base import FixedEpsilonAttack, MinimizationAttack, State
    from brittle.in_memory import attack

__all__ = [
    "BrittleError",
    "FixedEpsilonAttack",
    "MinimizationAttack",
    "Results",
    "State",
    "attack",
    "compare",
    "load",
]
_MODULES = dict.fromkeys(("Results", "compare", "load"), "brittle.api")
_MODULES["attack"] = "brittle.in_memory"


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `brittle --help` doesn't wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'brittle' has no attribute {name!r}")
    state = random.getstate()  # Rich draws from the caller's generator as it is imported
    try:
        return getattr(import_module(_MODULES.get(name, "brittle.attacks.base")), name)
    finally:
        random.setstate(state)
