"""Keeps the user's folders out of a run, which is made to be passed on."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:[/\\]|\\\\")  # on any system, since a sheet may be another's


def leads_outside(path: str) -> bool:
    return bool(ABSOLUTE.match(path)) or path.startswith(("../", "..\\"))


def last_name(path: str) -> str:
    """The last part of a path that leads out of the working folder. Other text stays as it is."""
    return PurePosixPath(path.replace("\\", "/")).name or path if leads_outside(path) else path


def below_shared_folder(paths: Sequence[str], folder: Path | None = None) -> list[str]:
    """Cut paths that lead outside to their part below `folder`, or below the one they share."""
    outside = {p: PurePosixPath(p.replace("\\", "/")) for p in set(paths) if leads_outside(p)}
    if not outside:
        return list(paths)
    levels = zip(*{path.parent.parts for path in outside.values()}, strict=False)
    shared = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    if folder and shared[: len(own := folder.absolute().parts)] == own:
        shared = own
    return ["/".join(outside[p].parts[len(shared) :]) if p in outside else p for p in paths]


def without_folders(value: Any, files: Iterable[Path]) -> Any:
    """Take the folders that hold these files out of every text in nested lists and dicts."""
    spellings = {form for file in files for form in (file, file.absolute(), file.resolve())}
    folders = {Path.home(), Path.cwd(), *(form.parent for form in spellings)}
    starts = [f"{f}{os.sep}" for f in folders if leads_outside(f"{f}/") and f != Path(f.anchor)]
    longest_first = "|".join(map(re.escape, sorted(starts, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./\\])(?:{longest_first})")

    def shortened(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: shortened(item) for key, item in part.items()}
        if isinstance(part, list):
            return list(map(shortened, part))
        return pattern.sub("", part) if isinstance(part, str) else part

    return shortened(value)
