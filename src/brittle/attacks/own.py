"""A user's own attack, as a Python callable."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from brittle.attacks.base import DirectAttack, Oracle, Task
from brittle.errors import BrittleError, gist


class OwnAttack(DirectAttack):
    """An attack of your own, judged like the others."""

    title = "Own attack"
    accepts_tuned_copy = False  # it may stop a hair past the boundary, where the copy can differ

    name: str = Field(exclude=True)
    function: Callable[..., Any] = Field(exclude=True)
    code: str

    def passes(self) -> float:
        return 100  # nothing is known of it

    def propose(self, model: Oracle, task: Task, radii: Sequence[float]) -> Iterator[Tensor]:
        module, device = model.as_module(), task.clean.device
        for radius in radii:
            try:
                gpus = [device] if device.type == "cuda" else []
                with torch.random.fork_rng(gpus), torch.enable_grad():
                    torch.manual_seed(int(task.seed[0]))
                    pixels = self.function(module, task.clean.clone(), task.label.clone(), radius)
            except (BrittleError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise BrittleError(f"The attack {self.name!r} failed. {gist(error)}") from error
            if not isinstance(pixels, Tensor) or pixels.shape != task.clean.shape:
                found = tuple(pixels.shape) if isinstance(pixels, Tensor) else type(pixels).__name__
                raise BrittleError(
                    f"The attack {self.name!r} returned {found}. It must return the adversarial "
                    f"images alone, as a tensor of shape {tuple(task.clean.shape)}."
                )
            yield pixels.detach().to(task.clean)


def code_fingerprint(function: Callable[..., Any]) -> str:
    """Changes with the callable's code and with the values that it refers to."""
    return hashlib.sha256(_describe(function, depth=3).encode()).hexdigest()[:16]


def _describe(value: Any, depth: int) -> str:
    parts: list[Any]
    if isinstance(value, CodeType):
        constants = [_describe(constant, depth) for constant in value.co_consts]
        return repr((value.co_code, value.co_names, constants))
    if depth and isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords, *value.keywords.values()]
    elif depth and inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        named = sorted({**seen.globals, **seen.nonlocals}.items())
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *(v for _, v in named)]
    elif depth and inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.ismodule(value) or inspect.isclass(value):
        return str(value.__name__)
    elif depth and callable(value) and hasattr(value, "__dict__"):
        parts = [type(value), type(value).__call__, *vars(value).values()]
    else:
        shown = sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(shown))
    return repr([_describe(part, depth - 1) for part in parts])
