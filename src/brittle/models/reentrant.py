"""Gives a gradient through reentrant checkpoints, which refuse `torch.autograd.grad`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction


def has_reentrant_checkpoint(outputs: Tensor) -> bool:
    seen: set[Any] = {None}
    waiting: list[Any] = [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


@contextmanager
def checkpoints_as_plain_calls() -> Iterator[None]:
    """Keep the activations instead, which changes no value. torch has no switch for this."""

    def call(function: Callable[..., Any], _keeps_draws: bool, *arguments: Any) -> Any:
        return function(*arguments)

    kind: Any = CheckpointFunction
    if "apply" in vars(kind):  # a pass inside another
        yield
        return
    kind.apply = staticmethod(call)
    try:
        yield
    finally:
        del kind.apply
