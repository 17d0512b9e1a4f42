"""One forward pass, watched and changed operation by operation.

This reaches any model that is written with torch's functions, whether or not its steps are modules.
"""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

LAYERS = {"conv1d", "conv2d", "conv3d", "convolution", "linear", "matmul", "__matmul__", "mm"}
LAYERS |= {"batch_norm", "group_norm", "layer_norm"}
STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign"}
TWINS = 4


class Place(NamedTuple):
    """Names one call in a pass, in a way that doesn't depend on the batch."""

    function: str
    shape: tuple[int, ...]  # for one image
    earlier: int  # calls of that function on that shape


class Sources(NamedTuple):
    """The tensors from which a gradient might be led to a layer's input."""

    pixels: Tensor
    previous_layer: Tensor | None  # its output
    last_live: Tensor | None  # the last one of the input's size that still had a gradient


# Given a layer's place, its input and their sources, it returns the input to use.
BeforeLayer = Callable[[Place, Tensor, Sources], Tensor]


@dataclass
class Traced(TorchFunctionMode):
    pixels: Tensor
    classes: int
    rejoin: bool = False  # ignore `detach`, `no_grad`, inference mode and custom backward passes
    straight_through: bool = False  # give rounding the gradient of the identity
    before_layer: BeforeLayer | None = None
    after_layer: Callable[[Tensor], Tensor] | None = None
    # Every result with a value for each class, any of which may be the scores.
    by_class: dict[Place, Tensor] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        super().__init__()
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._previous_layer: Tensor | None = None
        # The last results made with the gradient off, each with a copy that has kept ours.
        self._twins: deque[tuple[Tensor, Tensor]] = deque(maxlen=TWINS)
        self._live: dict[int, Tensor] = {}  # by size

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]
        is_layer = name in LAYERS and bool(args) and self._is_batch(args[0])
        was_off = not torch.is_grad_enabled()
        if self._twins:
            args = tuple(self._twin(each) if isinstance(each, Tensor) else each for each in args)
        # Our own operations keep their gradient too, wherever the model has turned that off.
        with torch.inference_mode(False) if self.rejoin else nullcontext():
            if is_layer and self.before_layer:
                last_live = None if args[0].requires_grad else self._live.get(args[0].numel())
                sources = Sources(self.pixels, self._previous_layer, last_live)
                args = (
                    self.before_layer(self._place("input", name, args[0]), args[0], sources),
                    *args[1:],
                )
            result = self._call(name, function, args, dict(kwargs or {}))
            if not self._is_batch(result):
                return result
            if self.rejoin and was_off and result.requires_grad:
                self._twins.append((result, result.clone()))
            if is_layer:
                result = self._previous_layer = (
                    self.after_layer(result) if self.after_layer else result
                )
                result = result.clone() if self.before_layer else result  # for an in-place ReLU
            if result.requires_grad:
                self._live[result.numel()] = result
            if result.shape[1:] == (self.classes,) or (self.classes, result.shape[1:]) == (2, (1,)):
                self.by_class[self._place("result", name, result)] = result.clone()
        return result

    def _twin(self, value: Tensor) -> Tensor:
        """Swap the output of a custom autograd function for a copy with the true gradient."""
        if isinstance(value.grad_fn, BackwardCFunction):
            return next((twin for made, twin in self._twins if made is value), value)
        return value

    def _is_batch(self, value: Any) -> bool:
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        return is_float and value.ndim > 1 and len(value) == len(self.pixels)

    def _place(self, role: str, function: str, value: Tensor) -> Place:
        key = role, function, tuple(value.shape[1:])
        self._calls[key] += 1
        return Place(function, key[2], self._calls[key] - 1)

    def _call(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_live = bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        if name in ("__get__", "__set__"):
            name += getattr(function.__self__, "__name__", "")
        if self.rejoin and is_live:
            if name in ("detach", "__get__data"):
                return args[0].clone()
            if name == "register_hook":
                return function(args[0].clone(), *args[1:])
            if name in ("detach_", "requires_grad_", "__set__requires_grad"):
                return None if name.startswith("__set__") else args[0]
        if self.rejoin and function is torch.autograd.grad:  # as in a purifier's own descent
            kwargs |= {"create_graph": True, "retain_graph": True}
        if self.straight_through and is_live and name.removesuffix("_") in STEPS:
            given = args[0].clone()
            stepped = function(given.detach().clone(), *args[1:], **kwargs) + (
                given - given.detach()
            )
            return args[0].copy_(stepped) if name.endswith("_") else stepped
        try:
            return function(*args, **kwargs)
        except RuntimeError:  # it takes no tensor that has a gradient, as `numpy` doesn't
            with torch.no_grad():
                return function(*args, **kwargs)
