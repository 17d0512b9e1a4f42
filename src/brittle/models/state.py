"""Notes what modules hold, so that a change can be seen and undone."""

import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brittle.core.generators import fixed_randomness
from brittle.models.parts import ATOMS, MOST_ITEMS, is_own

Entries = dict[Any, Any]
ARRAYS = (Tensor, nn.Parameter, np.ndarray)


class Snapshot:
    """One module's attributes, with the lists, dicts and objects among them, but no child's."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        tables = _tables(module)
        self.empty = [table for table in tables if not len(table)]  # most are, so they go apart
        self.tables = [(table, _entries(table)) for table in tables if len(table)]
        self.given = self.tables  # what the module got to work on
        self.copies: list[tuple[Any, Any]] = []

    def isolate(self, copies: dict[int, Any], parameters: bool) -> None:
        """Give the module copies of its tensors, so that nothing writes to those noted here."""
        for table, entries in self.tables:
            for key, value in entries.items():
                is_wanted = type(value) in ARRAYS and (
                    parameters or type(value) is not nn.Parameter
                )
                if is_wanted and _is_array(value):
                    if id(value) not in copies:
                        copies[id(value)] = _copy(value)
                    table[key] = copies[id(value)]
                    self.copies.append((value, copies[id(value)]))
        if self.copies:
            self.given = [(table, _entries(table)) for table, _ in self.tables]

    def was_written(self) -> bool:
        """Whether any tensor or float has been written since, even with the value that it had."""
        if any(getattr(copy, "_version", 0) or not _equal(old, copy) for old, copy in self.copies):
            return True
        if not any(self.empty) and all(_holds(*pair) for pair in self.given):
            return False
        return [*map(id, _numbers(self.given))] != [
            *map(id, _numbers(Snapshot(self.module).tables))
        ]

    def was_reshaped(self) -> bool:
        """Whether a tensor has come, gone or changed its shape, as when a cache is filled."""
        old, new = self.tables, Snapshot(self.module).tables
        return _shapes(old) != _shapes(new)

    def restore(self, counters: bool) -> None:
        """Put all back. Counts and logs of calls go on, unless `counters` or a cache needs them."""
        changed = [(table, old) for table, old in self.tables if not _holds(table, old)]
        changed += [(table, {}) for table in filter(len, self.empty)]
        counts = [{} if counters else _counts(table, old) for table, old in changed]
        if any(counts) and self.was_reshaped():
            counts = [{}] * len(changed)
        for (table, old), going_on in zip(changed, counts, strict=True):
            _fill(table, old | going_on)


class _Enclosed:
    """A function's enclosed tensors as a table, since a hook may share one with its module."""

    def __init__(self, function: FunctionType) -> None:
        self.cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                self.cells += [cell] if _is_array(cell.cell_contents) else []

    def __len__(self) -> int:
        return len(self.cells)

    def __setitem__(self, index: int, value: Any) -> None:
        self.cells[index].cell_contents = value

    def items(self) -> Iterator[tuple[int, Any]]:
        return enumerate(cell.cell_contents for cell in self.cells)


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
    tables: list[Any] = []
    seen = set()
    waiting: list[Any] = [vars(module)]
    for value in waiting:  # it grows
        if isinstance(value, (dict, list, deque)):
            if not value:
                tables.append(value)
            elif id(value) not in seen and len(value) <= MOST_ITEMS:
                seen.add(id(value))
                tables.append(value)
                items = value.values() if isinstance(value, dict) else value
                waiting += [item for item in items if type(item) not in ATOMS]
        elif isinstance(value, FunctionType):
            tables.append(_Enclosed(value))
        elif not isinstance(value, (Tensor, set, tuple, nn.Module, type, ModuleType)):
            kind: type = type(value)
            if is_own(kind):
                waiting.append(getattr(value, "__dict__", None))
    return tables


def _entries(table: Any) -> Entries:
    if isinstance(table, (list, deque)):
        return dict(enumerate(table))
    return table.copy() if type(table) is dict else dict(table.items())


def _holds(table: Any, entries: Entries) -> bool:
    if len(table) != len(entries):
        return False
    now = _entries(table)
    return now.keys() == entries.keys() and all(map(is_, now.values(), entries.values()))


def _fill(table: Any, entries: Entries) -> None:
    if isinstance(table, list | deque):
        table.clear()
        table.extend(entries.values())
        return
    now = _entries(table)
    for key in now.keys() - entries.keys():
        del table[key]
    for key, value in entries.items():
        if now.get(key, table) is not value:
            table[key] = value


def _numbers(tables: Sequence[tuple[Any, Entries]]) -> list[Any]:
    values = (value for _, entries in tables for value in entries.values())
    return [value for value in values if type(value) is float or _is_array(value)]


def _shapes(tables: Sequence[tuple[Any, Entries]]) -> list[Any]:
    return [getattr(value, "shape", None) for value in _numbers(tables)]


def _counts(table: Any, old: Entries) -> Entries:
    """The whole numbers that have changed, or all of a table that is a log of calls."""
    new = _entries(table)
    if all(map(_is_plain, [*old.values(), *new.values()])):
        return new
    return {k: v for k, v in new.items() if type(v) is type(old.get(k)) is int and v != old[k]}


def _is_plain(value: Any) -> bool:
    """Whether it could be an entry in a log of calls."""
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (int, str)


def _is_array(value: Any) -> bool:
    """Whether it is a tensor or array of a kind that is safe to copy and compare."""
    if type(value) is np.ndarray:
        return bool(value.dtype.kind in "biuf")
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided


def _copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    copy = value.detach().clone()
    if isinstance(value, nn.Parameter):
        copy = nn.Parameter(copy, requires_grad=False)
    vars(copy).update(vars(value))  # such as a pruning mask that hangs on a weight
    return copy


def _equal(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return bool(np.array_equal(first, second, equal_nan=True))
    if (first.dtype, first.device) != (second.dtype, second.device):
        return False
    return first.is_meta or first.equal(second) or first.nan_to_num().equal(second.nan_to_num())
