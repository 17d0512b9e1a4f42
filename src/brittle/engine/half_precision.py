"""Runs a copy of a network in fp16 or bf16, or only its backward pass."""

from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from brittle.core.records import Precision
from brittle.models.classifier import Classifier

HALVES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
# fp16 would round a pixel's gradient to zero. Larger factors overflow in common networks.
LOSS_SCALE = 256

Product = nn.Conv2d | nn.Linear


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


class Halved(nn.Module):
    """Converts a copy's network to half precision. Its resize and normalisation stay in fp32."""

    def __init__(self, model: nn.Module, precision: Precision, backward_only: bool = False) -> None:
        super().__init__()
        self.model, self.scale = model, LOSS_SCALE if precision == "fp16" else 1
        for part in self.model.modules():
            if backward_only:
                if _is_plain_product(part):
                    weight = part.weight.detach().to(HALVES[precision])
                    part.register_forward_hook(partial(_with_half_backward, weight), prepend=True)
            elif isinstance(part, Classifier):
                part.network.to(HALVES[precision])
                part.input_type = HALVES[precision]

    def forward(self, pixels: Tensor) -> Any:
        logits = self.model(_ScaleGradient.apply(pixels, 1 / self.scale))
        return _ScaleGradient.apply(logits, self.scale)


def _is_plain_product(part: nn.Module) -> TypeGuard[Product]:
    if type(part) is nn.Conv2d:
        return part.padding_mode == "zeros" and not isinstance(part.padding, str)
    return type(part) is nn.Linear


def _with_half_backward(
    weight: Tensor, layer: Product, inputs: tuple[Tensor, ...], output: Tensor
) -> Any:
    if not (inputs and output.requires_grad):
        return output
    return _HalfBackward.apply(inputs[0], [output.detach()], layer, weight)


class _HalfBackward(torch.autograd.Function):
    """Passes a layer's output on, and takes its gradient with half-precision weights."""

    @staticmethod
    def forward(
        context: Any, given: Tensor, output: list[Tensor], layer: Product, weight: Tensor
    ) -> Tensor:
        context.layer, context.weight, context.shape = layer, weight, given.shape
        return output[0]  # from a list, or autograd would forbid an in-place ReLU on it

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        layer, weight = context.layer, context.weight
        halved = gradient.to(weight.dtype)
        if isinstance(layer, nn.Linear):
            found = halved @ weight
        else:
            how = layer.stride, layer.padding, layer.dilation, layer.groups
            found = conv2d_input(context.shape, weight, halved, *how)
        return found.to(gradient.dtype), None, None, None
