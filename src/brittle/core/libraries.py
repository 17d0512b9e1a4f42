"""Tells a user's own modules from the installed ones."""

import sys
import sysconfig

INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))


def is_library(module: str) -> bool:
    """Whether this imported module is part of Python, Brittle or an installed package."""
    package = module.partition(".")[0]
    built_in = package in ("brittle", *sys.builtin_module_names)
    return built_in or is_installed(_file_of(module) or _file_of(package))


def is_installed(file: str) -> bool:
    return file.startswith(INSTALLED) or "site-packages" in file or "dist-packages" in file


def _file_of(module: str) -> str:
    # Not with getattr, which makes a lazy module import its parts.
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
