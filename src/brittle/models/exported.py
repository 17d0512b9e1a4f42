"""Runs what torch.export made, which fixes the mode and often the batch size."""

from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_map


class Exported(nn.Module):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph
        shape = _example(graph).shape
        channels, height, width = (n if isinstance(n, int) else None for n in shape[1:])
        known = channels in (1, 3)  # otherwise they come last, or are left open
        self.channels = channels if known else None
        self.device = _example(graph).device
        self.least, self.most = _bounds(shape[0])
        self.size = (height, width) if known and height and width else None

    def train(self, mode: bool = True) -> Self:
        """Leave the graph alone, since it raises an error when its mode is set."""
        self.training = mode
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """Follow a move with the devices and the constants that the graph has fixed."""
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self.device = device
            for part in self.graph.modules():
                _move(part, device)
        super()._apply(fn, recurse)
        return self

    def forward(self, inputs: Tensor) -> Any:
        outputs = []
        for part in inputs.split(self.most or len(inputs)):
            filler = part[:1].detach().expand(max(0, self.least - len(part)), -1, -1, -1)
            outputs.append(self.graph(torch.cat([part, filler])))
        return tree_map(lambda *parts: torch.cat(parts)[: len(inputs)], *outputs)


def _bounds(batch: int | torch.SymInt) -> tuple[int, int | None]:
    """The least and the largest batch that the graph takes."""
    if isinstance(batch, int):
        return batch, batch
    node: Any = batch.node
    allowed = node.shape_env.bound_sympy(node.expr)
    return int(allowed.lower), int(allowed.upper) if allowed.upper < 2**31 else None


def _move(part: nn.Module, device: torch.device) -> None:
    for name, value in list(vars(part).items()):
        if isinstance(value, Tensor):
            setattr(part, name, value.to(device))
    if isinstance(part, fx.GraphModule):
        for node in part.graph.nodes:
            if node.kwargs.get("device") is not None:
                node.update_kwarg("device", device)
            if node.target is torch.ops.aten.to.device:
                node.update_arg(1, device)
        part.recompile()


def is_exported(module: nn.Module) -> TypeGuard[fx.GraphModule]:
    """Whether it is a graph that was recorded for a batch of images."""
    return isinstance(module, fx.GraphModule) and getattr(_example(module), "ndim", 0) == 4


def _example(graph: fx.GraphModule) -> Any:
    return next((node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")), None)
