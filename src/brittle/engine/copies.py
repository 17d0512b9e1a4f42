"""Faster copies of a network for the search, each kept only if it computes the same function."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from brittle.core.errors import is_out_of_memory
from brittle.core.records import Precision
from brittle.models.classifier import Classifier
from brittle.models.own import clone

LOGIT_TOLERANCE = 1e-3
# Rounding flips a few ReLUs, so gradients differ more than logits do.
GRADIENT_TOLERANCE = 0.1
HALF_SLACK = 100  # times those: enough to tell rounding from a copy that overflowed
HALVES: dict[Precision, torch.dtype] = {"fp16": torch.float16, "bf16": torch.bfloat16}
# fp16 would round a pixel's gradient to zero. Larger factors overflow in common networks.
LOSS_SCALE = 256


class Tuned(NamedTuple):
    model: nn.Module
    description: str


class ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Any:
        return self.model(pixels.contiguous(memory_format=torch.channels_last))


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


class Halved(nn.Module):
    """A copy whose network is in half precision. Its resize and normalisation stay in fp32."""

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        super().__init__()
        self.model, self.scale = clone(model), LOSS_SCALE if precision == "fp16" else 1
        for part in self.model.modules():
            if isinstance(part, Classifier):
                part.network.to(HALVES[precision])
                part.input_type = HALVES[precision]

    def forward(self, pixels: Tensor) -> Any:
        logits = self.model(_ScaleGradient.apply(pixels, 1 / self.scale))
        return _ScaleGradient.apply(logits, self.scale)


class Compiled(nn.Module):
    """Pads a batch to one of two sizes, since each new size costs another compilation."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.sizes = sorted({max(1, batch_size // 4), batch_size})
        self.model = torch.compile(model, dynamic=False)

    def forward(self, pixels: Tensor) -> Any:
        size = next((size for size in self.sizes if size >= len(pixels)), len(pixels))
        filler = pixels[:1].detach().expand(size - len(pixels), -1, -1, -1)
        # A plain query reuses the graph for gradients. Earlier models count against the limit.
        with torch.enable_grad(), torch._dynamo.config.patch(recompile_limit=256):
            padded = torch.cat([pixels, filler]).requires_grad_()
            logits = self.model(padded)[: len(pixels)]
        return logits if pixels.requires_grad else logits.detach()


def tune(model: nn.Module, probe: Tensor) -> Tuned:
    # One convolution is a patch embedding, with nothing to gain from either change.
    if sum(isinstance(part, nn.Conv2d) for part in model.modules()) > 1:
        for fold, channels_last in ((True, True), (True, False), (False, True)):
            with _unless_it_fails():
                candidate, changes = clone(model), []
                if fold and _fold_batch_norms(candidate, probe):
                    changes.append("batch norms folded")
                if channels_last:
                    candidate = ChannelsLast(candidate)
                    changes.append("channels-last")
                if changes and same_function(model, candidate, probe):
                    return Tuned(candidate, ", ".join(changes))
    return Tuned(model, "the model itself")


def halved(model: nn.Module, precision: Precision, probe: Tensor) -> nn.Module | None:
    with _unless_it_fails():
        if same_function(model, candidate := Halved(model, precision), probe, HALF_SLACK):
            return candidate
    return None


def compiled(
    model: nn.Module, precision: Precision, batch_size: int, probe: Tensor
) -> nn.Module | None:
    with _unless_it_fails():
        candidate, slack = Compiled(model, batch_size), 1 if precision == "fp32" else HALF_SLACK
        batches = (probe[torch.arange(size) % len(probe)] for size in candidate.sizes)
        if all(same_function(model, candidate, batch, slack) for batch in batches):
            return candidate
    return None


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's own code, and the compiler, raise all kinds
        if is_out_of_memory(error):
            raise


def _fold_batch_norms(model: nn.Module, probe: Tensor) -> bool:
    pairs = _convolution_norm_pairs(model, probe)
    for convolution, norm in pairs:
        assert norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias,
            norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias,
        )  # fmt: skip
    folded = {norm for _, norm in pairs}
    for name, part in list(model.named_modules(remove_duplicate=False)):
        if part in folded:
            model.set_submodule(name, part.act if _is_timms_norm(part) else nn.Identity())
    model.requires_grad_(False)
    return bool(pairs)


def _convolution_norm_pairs(
    model: nn.Module, probe: Tensor
) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Watch one pass for norms fed straight by a convolution. Tracing fails on much code."""
    outputs: list[tuple[Tensor, nn.Conv2d]] = []
    pairs: list[tuple[nn.Conv2d, nn.BatchNorm2d]] = []
    calls: Counter[nn.Module] = Counter()

    def watch(part: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[part] += 1
        if isinstance(part, nn.Conv2d):
            outputs.append((output, part))
        elif isinstance(part, nn.BatchNorm2d) and part.running_mean is not None:
            # A version above 0 means that something changed the tensor in place on the way.
            feeding = (c for made, c in outputs if made is inputs[0] and not made._version)
            pairs.extend((convolution, part) for convolution in feeding)

    kinds = (nn.Conv2d, nn.BatchNorm2d)
    parts = [part for part in model.modules() if type(part) in kinds or _is_timms_norm(part)]
    hooks = [part.register_forward_hook(watch) for part in parts]
    with torch.no_grad():
        model(probe)
    for hook in hooks:
        hook.remove()
    norms_fed = Counter(convolution for convolution, _ in pairs)
    return [(c, norm) for c, norm in pairs if calls[c] == calls[norm] == norms_fed[c] == 1]


def same_function(model: nn.Module, candidate: nn.Module, probe: Tensor, slack: float = 1) -> bool:
    def logits_and_gradient(network: nn.Module) -> tuple[Tensor, Tensor]:
        pixels = probe.clone().requires_grad_()
        with torch.enable_grad():
            logits = network(pixels)
            return logits.detach(), torch.autograd.grad(logits.amax(1).sum(), pixels)[0]

    tolerances = (min(slack * each, 0.9) for each in (LOGIT_TOLERANCE, GRADIENT_TOLERANCE))
    pairs = zip(logits_and_gradient(model), logits_and_gradient(candidate), tolerances, strict=True)
    return all((found - exact).norm() <= share * exact.norm() for exact, found, share in pairs)


def _is_timms_norm(part: nn.Module) -> bool:
    """timm's batch norm with its activation, told by name to spare the import."""
    return type(part).__module__.startswith("timm.") and type(part).__name__ == "BatchNormAct2d"
