"""Finds all that a model is made of, also what `nn.Module` doesn't list."""

import dis
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from threading import get_ident
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brittle.core.libraries import is_library

ATOMS = {type(None), bool, int, float, str, bytes}
COLLECTIONS = (dict, list, tuple, set, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MOST_ITEMS = 2000  # a longer collection holds data, and not layers


@dataclass
class Parts:
    modules: list[nn.Module] = field(default_factory=list)
    parameters: list[nn.Parameter] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)


def reach(model: Any) -> Parts:
    """Follow attributes, collections, hooks, closures and the globals that the model's code reads.

    The order is the same in every process.
    """
    parts, seen, waiting = Parts(), {}, deque([model])
    while waiting:
        if id(value := waiting.popleft()) in seen:
            continue
        seen[id(value)] = value  # kept alive, so that its id stays its own
        if isinstance(value, nn.Module):
            parts.modules.append(value)
        elif isinstance(value, nn.Parameter):
            parts.parameters.append(value)
        elif isinstance(value, FunctionType):
            parts.functions.append(value)
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            parts.generators.append(value)
        waiting += [item for item in _held_by(value) if type(item) not in ATOMS]
    return parts


def roots(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that are no child of another of them."""
    modules = list(modules)
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def unlisted(model: nn.Module) -> list[nn.Module]:
    """The layers and parameters that the model uses but that `modules()` passes over."""
    parts, listed = reach(model), set(map(id, model.modules()))
    found = roots(module for module in parts.modules if id(module) not in listed)
    held = {id(weight) for module in (model, *found) for weight in module.parameters()}
    loose = [weight for weight in parts.parameters if id(weight) not in held]
    return [*found, nn.ParameterList(loose)] if loose else found


def only_wraps(module: nn.Module) -> bool:
    """Whether it is DataParallel or torch.compile's wrapper, with no hook or `forward` added."""
    kind = type(module)
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if hasattr(module, "_orig_mod"):
        return kind.__module__.startswith("torch.") and hasattr(module.forward, "__wrapped__")
    return "forward" not in vars(module) and any(
        isinstance(module, base) and kind.forward is base.forward
        for base in (nn.DataParallel, nn.parallel.DistributedDataParallel)
    )


@contextmanager
def on_each_call(act: Callable[[nn.Module], object]) -> Iterator[None]:
    """Act on each module just before this thread calls it, however it is reached."""
    thread = get_ident()

    def hook(module: nn.Module, _inputs: Any) -> None:
        if get_ident() == thread:
            act(module)

    with nn.modules.module.register_module_forward_pre_hook(hook), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        yield


@lru_cache(maxsize=1024)
def is_own(kind: type) -> bool:
    """Whether this class is the user's, or is one that only holds the user's values."""
    return kind is SimpleNamespace or not is_library(kind.__module__)


def enclosed(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, (Tensor, type, ModuleType)):
        return ()
    if isinstance(value, COLLECTIONS):
        if len(value) > MOST_ITEMS:
            return ()
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return *enclosed(value), *defaults, *_globals_of(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, torch.jit.ScriptModule):
        return *value.children(), *value.parameters(recurse=False)
    kind: type = type(value)
    is_compilers = kind.__module__.startswith("torch._") and not isinstance(value, nn.Module)
    if is_own(kind) or (callable(value) and not is_compilers):
        attributes = getattr(value, "__dict__", {}).values()
        filled = [item for item in attributes if not isinstance(item, COLLECTIONS) or len(item)]
        return *filled, *_used_members(kind)
    return ()


def _globals_of(function: FunctionType) -> list[Any]:
    scope = function.__globals__
    if is_library(scope.get("__name__") or ""):
        return []
    return [scope.get(name) for name in _names(function.__code__, "LOAD_GLOBAL")]


def _used_members(kind: type) -> list[Any]:
    """The methods and class attributes that a call can come to, which leaves out `__init__`."""
    if not is_own(kind):
        return []
    owners = [vars(owner) for owner in kind.__mro__ if is_own(owner)]
    names, found = ["__call__", "forward"], []
    for name in names:  # it grows
        for member in (members[name] for members in owners if name in members):
            found.append(member := getattr(member, "__func__", getattr(member, "fget", member)))
            if isinstance(member, FunctionType):
                read = _names(member.__code__, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
                names += [each for each in read if each not in names]
    return found


@lru_cache(maxsize=1024)
def _names(code: CodeType, *operations: str) -> tuple[str, ...]:
    """What these operations name in the code and its nested functions."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname in operations]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names(constant, *operations)
    return tuple(dict.fromkeys(names))
