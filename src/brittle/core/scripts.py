"""A function in a user's own file, named as FILE.py:FUNCTION."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from brittle.core.errors import BrittleError, did_you_mean
from brittle.core.seeding import keyed_seed


@contextmanager
def function_in(file: Path, name: str) -> Iterator[Callable[..., Any]]:
    """Run the file and give its function. Inside the block, it may import the file's neighbours."""
    spec = importlib.util.spec_from_file_location(f"brittle_{keyed_seed(str(file)):x}", file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise BrittleError(f"There is no file {file}.")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(file.resolve().parent))
    try:
        spec.loader.exec_module(script)
        if not callable(function := getattr(script, name, None)):
            hint = did_you_mean(name, vars(script))
            raise BrittleError(f"{file} has no function {name!r}.{hint}")
        yield function
    finally:
        sys.path.remove(folder)
