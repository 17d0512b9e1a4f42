"""Which of these image classifiers breaks first, and how sure are we?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from brittle.errors import BrittleError

if TYPE_CHECKING:
    from brittle.api import compare
    from brittle.results import Results

__all__ = ["BrittleError", "Results", "compare"]

# Imported on first use, so that `brittle --help` doesn't wait for torch.
_HOMES = {"compare": "brittle.api", "Results": "brittle.results"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'brittle' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
