"""Tells a user's own modules from the installed ones."""

import sys
import sysconfig

INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def is_library(module: str) -> bool:
    """Whether this imported module is part of Python, Brittle or an installed package."""
    package = module.partition(".")[0]
    file = _file_of(module) or _file_of(package)
    installed = file.startswith(INSTALLED) or "site-packages" in file or "dist-packages" in file
    return installed or package in ("brittle", *sys.builtin_module_names)


def _file_of(module: str) -> str:
    # Not with getattr, which makes a lazy module import its parts.
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
