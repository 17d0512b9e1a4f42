"""Notes what modules hold, so that a change can be seen and undone."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brittle.core.generators import fixed_randomness
from brittle.models.parts import ATOMS, MOST_ITEMS, is_own

Entries = dict[Any, Any]


class Snapshot:
    """One module's attributes, with the lists, dicts and objects among them, but no child's."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.tables = [(table, _entries(table)) for table in _tables(module)]
        self.numbers = [
            value
            for _, entries in self.tables
            for value in entries.values()
            if type(value) is float or _is_array(value)
        ]

    def isolate(self, copies: dict[int, Any], parameters: bool) -> None:
        """Give the module copies of its tensors, so that nothing writes to those noted here."""
        for table, entries in self.tables:
            for key, value in entries.items():
                if _is_array(value) and (parameters or not isinstance(value, nn.Parameter)):
                    if id(value) not in copies:
                        copies[id(value)] = _copy(value)
                    table[key] = copies[id(value)]

    def has_shapes_of(self, other: "Snapshot") -> bool:
        ours, theirs = ([getattr(v, "shape", None) for v in s.numbers] for s in (self, other))
        return ours == theirs

    def has_values_of(self, other: "Snapshot") -> bool:
        return self.has_shapes_of(other) and all(map(_equal, self.numbers, other.numbers))

    def restore(self, counters: bool) -> None:
        """Put all back. Counts and logs of calls go on, unless `counters` or a cache needs them."""
        changed = [(table, old) for table, old in self.tables if not _holds(table, old)]
        counters = counters or (bool(changed) and not self.has_shapes_of(Snapshot(self.module)))
        for table, old in changed:
            new = _entries(table)
            if counters:
                _fill(table, old)
            elif not all(map(_is_plain, [*old.values(), *new.values()])):
                counts = {k: v for k, v in new.items() if type(v) is type(old.get(k)) is int}
                _fill(table, old | counts)


@contextmanager
def undone(
    modules: Iterable[nn.Module], parameters: bool = True, counters: bool = False
) -> Iterator[list[Snapshot]]:
    """Let the modules work on copies of their tensors, and then put back what they held."""
    snapshots = [Snapshot(module) for module in modules]
    copies: dict[int, Any] = {}  # tensors that were tied stay so
    try:
        for snapshot in snapshots:
            snapshot.isolate(copies, parameters)
        yield snapshots
    finally:
        for snapshot in snapshots:
            snapshot.restore(counters)


@contextmanager
def generators_restored(generators: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for generator in generators:
            undo.callback(_set_state, generator, state_of(generator))
        yield


@contextmanager
def same_draws(generators: Sequence[Any], device: torch.device) -> Iterator[None]:
    """Give a model the same draws each time, from the global generators and from its own."""
    with fixed_randomness(device), generators_restored(generators):
        yield


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _tables(module: nn.Module) -> list[Any]:
    if isinstance(module, torch.jit.ScriptModule):
        return [module._parameters, module._buffers]
    tables, seen = [], set()
    waiting: list[Any] = [vars(module)]
    for value in waiting:  # it grows
        if isinstance(value, dict | list | deque):
            if not value:
                tables.append(value)
            elif id(value) not in seen and len(value) <= MOST_ITEMS:
                seen.add(id(value))
                tables.append(value)
                items = value.values() if isinstance(value, dict) else value
                waiting += [item for item in items if type(item) not in ATOMS]
        elif not isinstance(value, nn.Module | Tensor | type | ModuleType | FunctionType):
            kind: type = type(value)
            if is_own(kind):
                waiting.append(getattr(value, "__dict__", None))
    return tables


def _entries(table: Any) -> Entries:
    if isinstance(table, list | deque):
        return dict(enumerate(table))
    return dict(table.items()) if len(table) else {}


def _holds(table: Any, entries: Entries) -> bool:
    if len(table) != len(entries):
        return False
    return not entries or all(entries.get(k, table) is v for k, v in _entries(table).items())


def _fill(table: Any, entries: Entries) -> None:
    if isinstance(table, list | deque):
        table.clear()
        table.extend(entries.values())
        return
    for key in [key for key, _ in table.items() if key not in entries]:
        del table[key]
    for key, value in entries.items():
        table[key] = value


def _is_plain(value: Any) -> bool:
    """Whether it could be an entry in a log of calls."""
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | str)


def _is_array(value: Any) -> bool:
    """Whether it is a tensor or array of a kind that is safe to copy and compare."""
    if type(value) is np.ndarray:
        return bool(value.dtype.kind in "biuf")
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    copy = value.detach().clone()
    return nn.Parameter(copy, requires_grad=False) if isinstance(value, nn.Parameter) else copy


def _equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first is second or bool(np.array_equal(first, second, equal_nan=True))
    if (first.dtype, first.device) != (second.dtype, second.device):
        return False
    return first.is_meta or first.equal(second) or first.nan_to_num().equal(second.nan_to_num())
