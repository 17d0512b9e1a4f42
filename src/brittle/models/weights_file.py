"""Reads every tensor of a weights file, without running any object that was pickled with them."""

import pickletools
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from brittle.core.errors import BrittleError, some_of

MOST_ENTRIES = 1_000_000
LEGACY_PICKLES = 4  # before zip archives, torch.save wrote three headers and then the content
MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # a state dict's names leave these out
# A member that marks each kind of archive, and the function that loads it.
PROGRAMS = {
    "constants.pkl": ("a TorchScript file", "torch.jit.load"),
    "archive_format": ("a torch.export file", "torch.export.load"),
    "serialized_exported_program.json": ("a torch.export file", "torch.export.load"),
}


@dataclass
class WeightsFile:
    """A file's content, flattened: `{"a": {"b.c": x}}` has the entry `a.b.c`, at home in `a.`."""

    path: Path
    entries: dict[str, Any] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)
    objects: list[str] = field(default_factory=list)  # the classes and functions that it names

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.entries.items() if isinstance(value, Tensor)}

    def describe(self) -> str:
        """Quote the first keys of each of its dicts."""
        by_home: dict[str, list[str]] = {}
        for name in self.tensors:
            by_home.setdefault(self.homes[name].partition(".")[0], []).append(name)
        keys = some_of([some_of(names, 4) for names in by_home.values()], 4, "; ")
        text = f"The file's keys are {keys}." if keys else "The file holds no tensors."
        return text + _never_run(self.objects)


class StandIn:
    """Takes the place of every class and function that a pickle names, and does nothing."""

    def __new__(cls, *arguments: Any) -> Any:
        # Dicts of other classes are made empty and then filled, and torch fills only its own kinds.
        return OrderedDict() if all(map(callable, arguments)) else super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> WeightsFile:
    if not path.is_file():
        raise BrittleError(f"There is no weights file {path}.")
    refuse_program(path)
    file = WeightsFile(path)
    try:
        content = load_file(path) if path.suffix == ".safetensors" else _unpickle(file)
    except Exception as error:
        raise BrittleError(
            f"{path} is cut off, or is not as safetensors or torch.save's default protocol write "
            f"it.{_never_run(file.objects)} Get it again, or save the model's state_dict() alone."
        ) from error
    for count, (name, home, value) in enumerate(_walk(content, "", ())):
        if count > MOST_ENTRIES:
            raise BrittleError(f"{path} has more than {MOST_ENTRIES:,} entries.")
        file.entries[name], file.homes[name] = value, home
    return file


def refuse_program(path: Path) -> None:
    """Refuse a saved program, since torch's loaders for those can run any code that it holds."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(name).name for name in archive.namelist()}
    except zipfile.BadZipFile:
        return
    if found := sorted(PROGRAMS.keys() & members):
        kind, loader = PROGRAMS[found[0]]
        raise BrittleError(
            f"{path} is {kind}, and loading one can run any code. If you trust it, give the model "
            f"as FILE.py:FUNCTION, with a function that returns {loader}({path.name!r})."
        )


def _unpickle(file: WeightsFile) -> Any:
    if zipfile.is_zipfile(file.path):
        with zipfile.ZipFile(file.path) as archive:
            (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as stream:
                names = set(_globals(stream))
    else:
        with file.path.open("rb") as stream:
            names = {name for _ in range(LEGACY_PICKLES) for name in _globals(stream)}
    usual = ("torch._utils.", "collections.", "builtins.", "__builtin__.", "_codecs.")
    file.objects = sorted(n for n in names if not n.startswith(usual) and "Storage" not in n)
    # torch keeps to its own meaning of the names that it trusts.
    with torch.serialization.safe_globals([(StandIn, name) for name in names]):
        return torch.load(file.path, map_location="cpu", weights_only=True)


def _globals(stream: IO[bytes]) -> Iterator[str]:
    """The classes and functions that one pickle names, in Python 2's spelling and in 3's."""
    for operation, argument, _ in pickletools.genops(stream):
        if operation.name == "GLOBAL":
            module, name = str(argument).split()
            yield f"{module}.{name}"
            renamed = IMPORT_MAPPING.get(module, module), name
            yield ".".join(NAME_MAPPING.get((module, name), renamed))


def _walk(value: Any, home: str, parents: tuple[int, ...]) -> Iterator[tuple[str, str, Any]]:
    if id(value) in parents:
        return
    parents = (*parents, id(value))
    if isinstance(value, dict):
        items = [*dict.items(value), *getattr(value, "__dict__", {}).items()]
    elif isinstance(value, list | tuple):
        items = [(i, item) for i, item in enumerate(value) if not isinstance(item, int | float)]
    else:
        return
    for key, item in items:
        if key in MODULE_TABLES:
            yield from _walk(item, home, parents)
        elif key != "_metadata":
            yield f"{home}{key}", home, item
            yield from _walk(item, f"{home}{key}.", parents)


def _never_run(objects: list[str]) -> str:
    return f" Its pickled objects ({some_of(objects, 4)}) are never run." if objects else ""
