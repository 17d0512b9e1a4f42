"""Which of these image classifiers breaks first, and how sure are we?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from brittle.core.errors import BrittleError

if TYPE_CHECKING:
    from brittle.api import Results, compare, load
    from brittle.attacks.base import FixedEpsilonAttack, MinimizationAttack, State

__all__ = [
    "BrittleError",
    "FixedEpsilonAttack",
    "MinimizationAttack",
    "Results",
    "State",
    "compare",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `brittle --help` doesn't wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'brittle' has no attribute {name!r}")
    module = "brittle.api" if name in ("Results", "compare", "load") else "brittle.attacks.base"
    return getattr(import_module(module), name)
