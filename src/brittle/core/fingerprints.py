"""A digest of a user's callable, so that a run folder notices when it changes.

It follows all that the callable refers to, however deep, and stops only at a library's code. A
change that it misses would resume stale records, so anything in doubt is included.
"""

import dis
import hashlib
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec, resolve_name
from logging import Logger
from numbers import Number
from os import PathLike
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from brittle.core.libraries import is_installed, is_library

# What Python and pydantic keep on a class or module. It varies with the process or the file's
# place, and not with what the code does. An attack's fields are stored with its settings.
BOOKKEEPING = re.compile(
    r"_abc_impl|__pydantic_\w+|__(annotat\w+|builtins|cached|dict|doc|file|firstlineno|loader"
    r"|module|name|orig_bases|parameters|path|signature|slotnames|spec|weakref)__"
)
COMPILER = "torch._dynamo"  # what torch.compile adds to a callable differs in each process
ATOMS = (type(None), bool, int, float, str, bytes)


def code_fingerprint(function: Callable[..., Any]) -> str:
    """Hash the callable's code and the values that it refers to."""
    digest = hashlib.sha256()
    for text in _Walk(function).texts():
        digest.update(text.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:16]


class _Walk:
    """A visit to everything that a callable is made of, in an order that every process repeats."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.waiting: list[Any] = [function]
        self.seen: dict[int, tuple[int, Any]] = {}  # each is kept alive, so its id stays its own
        self.words: set[str] = set()  # every name and string so far
        self.unused: list[dict[str, Any]] = []  # each own module's members that no word has named
        while isinstance(function, partial):
            function = function.func
        home = _package(getattr(function, "__module__", ""))
        self.home = None if home in ("brittle", "torch", *sys.stdlib_module_names) else home

    def texts(self) -> Iterator[str]:
        while self.waiting:
            yield self._visit(self.waiting.pop())
            if not self.waiting:
                self._follow_modules()

    def _visit(self, value: Any) -> str:
        if type(value) in ATOMS:
            if isinstance(value, str):
                self.words.add(value)
            return repr(value)
        if id(value) in self.seen:
            return f"again {self.seen[id(value)][0]}"
        if type(value) not in (tuple, frozenset, CodeType):  # Python shares equal ones at will
            self.seen[id(value)] = len(self.seen), value
        parts = self._parts(value)
        self.waiting += parts
        return f"{type(value).__name__} of {len(parts)}"

    def _follow_modules(self) -> None:
        for members in self.unused:
            for name in sorted(self.words & members.keys()):
                self.waiting += [name, members.pop(name)]

    def _is_library(self, module: str) -> bool:
        """The callable's own package is followed even if it is installed."""
        return is_library(module) and _package(module) != self.home

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, ModuleType):
            if not self._is_library(value.__name__):
                self.unused.append(_members(value))
            return [value.__name__]
        if isinstance(value, type):
            # A class that is made by `exec` or `type` may name a library as its module.
            offered = getattr(sys.modules.get(value.__module__), "__dict__", {})
            if self._is_library(value.__module__) and value is offered.get(value.__name__):
                return [type.__repr__(value)]
            return [type(value), value.__bases__, _members(value)]
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__", "")
            if module.startswith(COMPILER):
                return [getattr(value, "__wrapped__", None)]
            # A library's function may wrap the user's, or enclose the user's values.
            held = [_enclosed(value), value.__defaults__, value.__kwdefaults__, vars(value)]
            if self._is_library(module):
                return [f"{module}.{value.__code__.co_qualname}", *held]
            return [value.__code__, list(_used(value.__code__, value.__globals__)), *held]
        if isinstance(value, CodeType):
            arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            body = value.co_code, value.co_exceptiontable, value.co_names, value.co_consts
            return [*arguments, *body]
        return _object_parts(value)


def _object_parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8)
        return [f"{value.dtype}{value.shape}", _digest(flat.numpy())]
    if isinstance(value, torch.jit.ScriptFunction):
        graph: Any = value.inlined_graph
        return [graph.str(print_source_ranges=False)]
    if kind.__module__.startswith(COMPILER):
        return [getattr(value, "_orig_mod", None)]
    if hasattr(kind, "__array__") and is_library(kind.__module__):
        array = np.asarray(value)
        content = array.tolist() if array.dtype.hasobject else _digest(array)
        return [f"{array.dtype}{array.shape}", content, getattr(value, "axes", None)]
    if isinstance(value, Logger | PathLike):  # their attributes are caches
        return [_plain(value)]
    if inspect.isbuiltin(value):
        return [value.__qualname__, value.__self__]
    return [kind, *_content(value), *_attributes(value)]


def _content(value: Any) -> list[Any]:
    """What an object holds apart from its attributes."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=_plain)
    if isinstance(value, str | bytes | Number) or not _attributes(value):
        return [_plain(value)]
    return []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Its `__dict__` and its slots, where a property, method or partial keeps its function."""
    found = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        for name, slot in vars(owner).items():
            if isinstance(slot, MemberDescriptorType) and not name.endswith("offset__"):
                with suppress(AttributeError):  # an empty slot
                    found[name] = slot.__get__(value)
    return [(name, part) for name, part in found.items() if name != "__doc__"]


def _members(owner: type | ModuleType) -> dict[str, Any]:
    return {name: part for name, part in vars(owner).items() if not BOOKKEEPING.fullmatch(name)}


def _enclosed(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            values.append(cell.cell_contents)
    return values


def _used(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    """The globals that this code and its nested functions read, and the own modules they import."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not BOOKKEEPING.fullmatch(step.argval):
            yield scope.get(step.argval)
        elif step.opname == "IMPORT_NAME":
            level, names = (argument.argval for argument in steps[index - 2 : index])
            yield _own_module("." * level + step.argval, names, scope)
        elif isinstance(step.argval, CodeType):
            yield from _used(step.argval, scope)


def _own_module(name: str, members: tuple[str, ...] | None, scope: dict[str, Any]) -> Any:
    """Import what a function imports as it runs, unless it is a library's or is missing."""
    with suppress(ImportError, ValueError):  # a module made by hand has no spec
        name = resolve_name(name, scope.get("__package__"))
        spec = find_spec(_package(name))
        beside = _package(name) == _package(scope.get("__name__"))
        if spec and (beside or not is_installed(spec.origin or "")):
            return __import__(name, fromlist=members or ())
    return None


def _digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _plain(value: Any) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
