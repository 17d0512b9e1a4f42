"""Copies a model, and holds the one check that a copy answers as the model does."""

import copy
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from brittle.core.errors import is_out_of_memory
from brittle.models.parts import COLLECTIONS, enclosed, on_each_call, reach
from brittle.models.state import Snapshot, same_draws

M = TypeVar("M", bound=nn.Module)

TOLERANCE = 1e-3  # of the outputs' spread
HALF_SLACK = 100  # times that: enough to tell rounding from a copy that overflowed


def clone(model: M) -> M | None:
    """A deep copy whose hooks and lambdas use its own layers, or None if it would share one."""
    parts = reach(model)
    # deepcopy refuses the outputs that a pass left behind.
    memo: dict[int, Any] = {
        id(leaf): leaf.detach().clone()
        for module in parts.modules
        for _, entries in Snapshot(module).tables
        for value in entries.values()
        for leaf in (tree_leaves(value) if isinstance(value, tuple) else [value])
        if isinstance(leaf, Tensor) and not leaf.is_leaf
    }
    closures = [function for function in parts.functions if _may_enclose_state(function)]
    memo |= {id(function): _twin(function) for function in closures}
    with unless_it_fails():
        made = copy.deepcopy(model, memo)
        for function in closures:
            _bind(memo[id(function)], function, partial(_counterpart, memo))
        theirs = reach(made)
        own = {id(part) for part in (*parts.modules, *parts.parameters)}
        if own.isdisjoint(map(id, (*theirs.modules, *theirs.parameters))):
            return made
    return None


def faithful_copy(model: M, pixels: Tensor) -> M | None:
    """A copy that has been shown to answer as the model does, or None."""
    made = clone(model)
    return made if made is not None and departure(model, made, pixels) <= TOLERANCE else None


def departure(model: nn.Module, candidate: nn.Module, pixels: Tensor) -> float:
    """How far the candidate's outputs are from the model's, as a share of their spread.

    It is infinite if the candidate fails, or calls a layer of the model's. A random model and its
    copy get the same draws.
    """
    called: list[dict[int, nn.Module]] = []
    found = []
    with unless_it_fails():
        for network in (model, candidate):
            called.append({})
            with on_each_call(lambda layer: called[-1].setdefault(id(layer), layer)):
                found.append(answers(network, pixels))
        if called[0].keys().isdisjoint(called[1]):
            return difference(*found)
    return math.inf


def answers(model: nn.Module, pixels: Tensor) -> Tensor:
    """The outputs for the pixels and then for their negative, since a kept output may fit one."""
    with torch.no_grad(), uncompiled(), same_draws(reach(model).generators, pixels.device):
        outputs = [tree_leaves(model(batch))[0] for batch in (pixels.clone(), 1 - pixels)]
    return torch.cat(outputs).flatten(1).cpu()


def difference(exact: Tensor, found: Tensor) -> float:
    """The distance between two sets of outputs, whatever offset or mask they share."""
    if exact.shape != found.shape or not exact.isnan().equal(found.isnan()):
        return math.inf
    exact, found = exact.cpu().double(), found.cpu().double()
    error = (found - exact).where((found != exact) & ~exact.isnan(), 0).norm()
    gaps = exact - exact.amax(1, keepdim=True) if exact.shape[1] > 1 else exact
    spread = gaps.where(gaps.abs() <= 100 * gaps.abs().nanquantile(0.75), 0).nan_to_num(0, 0, 0)
    return float(error / spread.norm()) if error else 0.0


def uncompiled() -> AbstractContextManager[Any]:
    """Spare a few trial passes the compiler, without importing it."""
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


@contextmanager
def unless_it_fails() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's own code, and the compiler, raise all kinds
        if is_out_of_memory(error):
            raise


def _twin(function: FunctionType) -> FunctionType:
    """The function with cells of its own. deepcopy would leave it enclosing the original."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    vars(twin).update(vars(function))
    return twin


def _may_enclose_state(function: FunctionType) -> bool:
    """Whether it holds layers, or a list, dict or tensor that a hook may share with them."""
    values = [*enclosed(function), *(function.__defaults__ or ())]
    held = reach([values, function.__kwdefaults__])
    return bool(held.modules or held.parameters) or any(
        isinstance(v, dict | list | Tensor) for v in values
    )


def _bind(twin: FunctionType, function: FunctionType, counterpart: Callable[[Any], Any]) -> None:
    for new, old in zip(twin.__closure__ or (), function.__closure__ or (), strict=True):
        new.cell_contents = counterpart(old.cell_contents)
    twin.__defaults__ = tuple(map(counterpart, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: counterpart(v) for k, v in (function.__kwdefaults__ or {}).items()}


def _counterpart(memo: dict[int, Any], value: Any) -> Any:
    """The copy's own value if this one is part of the model, and else the value itself."""
    held = reach(value)
    # Any other object, such as a trainer that holds the model, is the caller's and is not copied.
    may_be_layers = callable(value) or isinstance(value, (Tensor, *COLLECTIONS))
    is_the_models = id(value) in memo or (may_be_layers and (held.modules or held.parameters))
    return copy.deepcopy(value, memo) if is_the_models else value
