"""Puts modules in evaluation mode, and sees to what `eval()` misses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from brittle.models.parts import roots


def freeze(modules: Sequence[nn.Module]) -> None:
    for root in roots(modules):
        _evaluate(root)
    for module in modules:
        # Quantisation observers go on learning in evaluation mode.
        if "observer_enabled" in module._buffers:
            module.observer_enabled = torch.zeros_like(module.get_buffer("observer_enabled"))
        if isinstance(module, nn.RNNBase) and _cudnn_off not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_cudnn_off)
            module.register_forward_hook(_cudnn_as_before, always_call=True)


def _evaluate(module: nn.Module) -> None:
    try:
        module.eval()
    except NotImplementedError:  # an exported graph inside it has no mode to set
        for child in module.children():
            _evaluate(child)


def _cudnn_off(layer: nn.Module, _inputs: Any) -> None:
    """cuDNN has no backward pass for a recurrent layer in evaluation mode."""
    cudnn: Any = torch.backends.cudnn
    vars(layer)["_cudnn_was_on"], cudnn.enabled = cudnn.enabled, False


def _cudnn_as_before(layer: nn.Module, _inputs: Any, _output: Any) -> None:
    cudnn: Any = torch.backends.cudnn
    cudnn.enabled = vars(layer).pop("_cudnn_was_on", cudnn.enabled)
