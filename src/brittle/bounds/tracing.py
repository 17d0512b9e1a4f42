"""Records every operation that a forward pass applies to the image.

It watches torch's dispatcher, so hooks, functional calls and TorchScript are seen as layers are.
The model is handed tensors that hide their values, so it can't choose its steps by them unseen.
"""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from brittle.core.errors import gist, is_out_of_memory

FILLS = ("zeros", "ones", "full", "empty")
OF_THE_SHAPE_ALONE = {name for fill in FILLS for name in (f"{fill}_like", f"new_{fill}")}
READS_A_VALUE = {"local_scalar_dense", "is_nonzero", "equal"}


class Unsupported(Exception):
    """A network that can't be bounded. The message goes on from the model's name."""


@dataclass(frozen=True)
class Value:
    """Stands for a tensor that depends on the image: the image itself, or a step's result."""

    step: int  # 0 for the image
    shape: torch.Size


class Step(NamedTuple):
    name: str
    operation: Any
    arguments: dict[str, Any]  # by name; each tensor is a `Value`, or a constant on the CPU
    result: Value


def trace(
    model: Callable[[Tensor], Tensor], image: Tensor, known: Container[str]
) -> tuple[list[Step], Value]:
    """The steps from a batch of one image to the model's output. Each must have a `known` name."""
    recorder = _Recorder(known)
    try:
        with torch.inference_mode(False), torch.no_grad():
            given = recorder.hide(image.clone())
            with recorder:
                output = model(given)
    except Exception as error:  # a model's own code raises all kinds
        if is_out_of_memory(error):
            raise
        cause = gist(error.__cause__ or error)
        reason = recorder.refusal or f"reads its input other than by torch's operations ({cause})"
        raise Unsupported(reason) from error
    if recorder.refusal:  # the model caught the error
        raise Unsupported(recorder.refusal)
    if not isinstance(output, _Hidden):
        raise Unsupported("has an output that torch's operations don't make from the image")
    return recorder.steps, recorder.value_of(output)


class _Hidden(Tensor):
    """A tensor whose values only the dispatcher can reach: `numpy` and `tolist` fail on it."""

    plain: Tensor
    value: Value
    writes: int  # to its memory, when `value` was last right
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Act as a plain tensor after the pass, in case the model has kept one."""
        args, kwargs = tree_map_only(cls, lambda hidden: hidden.plain, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def tolist(self) -> Any:
        raise TypeError("tolist is not an operation on tensors")


class _Recorder(TorchDispatchMode):
    def __init__(self, known: Container[str]) -> None:
        super().__init__()
        self.known = known
        self.steps: list[Step] = []
        self.refusal = ""
        self._writes: Counter[int] = Counter()  # by the address of the memory

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__.strip("_").removeprefix("native_")
        hidden = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Hidden)]
        if torch.Tag.nondeterministic_seeded in operation.tags and "attention" not in name:
            self._refuse(f"is random (it calls {name})")
        if not hidden or name in OF_THE_SHAPE_ALONE:
            return _Hidden.__torch_dispatch__(operation, types, args, kwargs)
        if operation is torch.ops.aten.split.Tensor:  # as slices, which have one result each
            tensor, size, axis = (*args, kwargs.get("dim", 0))[:3]
            parts = [(tensor, axis, at, at + size) for at in range(0, tensor.shape[axis], size)]
            return [self.__torch_dispatch__(torch.ops.aten.slice.Tensor, types, p) for p in parts]
        if name in READS_A_VALUE:
            self._refuse("chooses its steps by the values in the image")
        if name not in self.known:
            self._refuse(f"uses {name}, for which Brittle has no bound")
        schema = operation._schema
        overwrites = schema.is_mutable and operation.overloadpacket.__name__.endswith("_")
        if "out" in kwargs or (overwrites and not isinstance(args[0], _Hidden)):
            self._refuse(f"writes the result of {name} into another tensor")
        if torch.Tag.inplace_view in operation.tags:
            self._refuse(f"changes a tensor's shape in place, with {name}_")

        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        named = tree_map_only(Tensor, self._kept, named)
        found = _Hidden.__torch_dispatch__(operation, types, args, kwargs)
        first, *rest = found if isinstance(found, tuple) else [found]
        if first.dtype not in (torch.float32, torch.float64):
            self._refuse(f"computes in {str(first.dtype).removeprefix('torch.')}")
        self.steps.append(Step(name, operation, named, Value(len(self.steps) + 1, first.shape)))
        if overwrites:
            self._writes[_address(first)] += 1
            return self._up_to_date(args[0])
        # Further results, such as where a maximum lay, are hidden too and have no `value`.
        return (self.hide(first), *map(_wrapped, rest)) if rest else self.hide(first)

    def hide(self, tensor: Tensor) -> _Hidden:
        """Hide the last step's result."""
        return self._up_to_date(_wrapped(tensor))

    def value_of(self, hidden: _Hidden) -> Value:
        if not hasattr(hidden, "value"):
            self._refuse("uses the positions of a pooling's maxima, or a layer's statistics")
        if hidden.writes != self._writes[_address(hidden.plain)]:
            self._refuse("overwrites a tensor in place, and then reads another view of it")
        return hidden.value

    def _up_to_date(self, hidden: _Hidden) -> _Hidden:
        hidden.value = Value(len(self.steps), hidden.shape)
        hidden.writes = self._writes[_address(hidden.plain)]
        return hidden

    def _kept(self, tensor: Tensor) -> Value | Tensor:
        if isinstance(tensor, _Hidden):
            return self.value_of(tensor)
        return tensor.detach().to("cpu", copy=True)  # the model may change it later

    def _refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise Unsupported(reason)


def _wrapped(tensor: Tensor) -> _Hidden:
    hidden: _Hidden = Tensor._make_wrapper_subclass(
        _Hidden,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        dtype=tensor.dtype,
        device=tensor.device,
    )
    hidden.plain = tensor
    return hidden


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
