"""Faster copies of a network for the search, each kept only if it computes the same function."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from brittle.core.records import Precision
from brittle.engine.gradients import differentiate
from brittle.engine.half_precision import Halved
from brittle.models.copying import HALF_SLACK, TOLERANCE, faithful_copy, unless_it_fails
from brittle.models.parts import reach
from brittle.models.state import same_draws

# Rounding flips a few ReLUs, so gradients differ more than logits do.
GRADIENT_TOLERANCE = 0.1


class Tuned(NamedTuple):
    model: nn.Module
    description: str


class ChannelsLast(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Any:
        return self.model(pixels.contiguous(memory_format=torch.channels_last))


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


class Sealed(nn.Module):
    """Calls a model, but shows none of its layers, so that nothing sets their mode or weights."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.call = model.__call__
        # Libraries of attacks read a model's device off its first parameter.
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)
        self.eval()

    def forward(self, pixels: Tensor) -> Any:
        return self.call(pixels)


def tune(model: nn.Module, probe: Tensor) -> Tuned:
    # One convolution is a patch embedding, with nothing to gain from either change.
    if sum(isinstance(part, nn.Conv2d) for part in model.modules()) > 1:
        for fold, channels_last in ((True, True), (True, False), (False, True)):
            with unless_it_fails():
                if (candidate := faithful_copy(model, probe)) is None:
                    break
                changes = []
                if fold and _fold_batch_norms(candidate, probe):
                    changes.append("batch norms folded")
                if channels_last:
                    candidate = ChannelsLast(candidate)
                    changes.append("channels-last")
                if changes and same_function(model, candidate, probe):
                    return Tuned(candidate, ", ".join(changes))
    return Tuned(model, "the model itself")


def halved(
    model: nn.Module, precision: Precision, probe: Tensor, backward_only: bool = False
) -> nn.Module | None:
    with unless_it_fails():
        if (copy := faithful_copy(model, probe)) is not None:
            candidate = Halved(copy, precision, backward_only)
            return candidate if same_function(model, candidate, probe, HALF_SLACK) else None
    return None


def compiled(
    model: nn.Module, precision: Precision, batch_size: int, probe: Tensor
) -> nn.Module | None:
    with unless_it_fails():
        candidate, slack = Compiled(model, batch_size), 1 if precision == "fp32" else HALF_SLACK
        batches = (probe[torch.arange(size) % len(probe)] for size in candidate.sizes)
        if all(same_function(model, candidate, batch, slack) for batch in batches):
            return candidate
    return None


def disposable(model: nn.Module, probe: Tensor) -> nn.Module:
    """A copy for code that may change it, or else the model behind a wall."""
    copy = faithful_copy(model, probe)
    return Sealed(model, probe.device) if copy is None else copy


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
        with torch.enable_grad(), same_draws(reach(network).generators, probe.device):
            logits = network(pixels)
            return logits.detach(), differentiate(logits.amax(1), pixels)

    tolerances = (min(slack * each, 0.9) for each in (TOLERANCE, GRADIENT_TOLERANCE))
    pairs = zip(logits_and_gradient(model), logits_and_gradient(candidate), tolerances, strict=True)
    return all((found - exact).norm() <= share * exact.norm() for exact, found, share in pairs)


def _is_timms_norm(part: nn.Module) -> bool:
    """timm's batch norm with its activation, told by name to spare the import."""
    return type(part).__module__.startswith("timm.") and type(part).__name__ == "BatchNormAct2d"
