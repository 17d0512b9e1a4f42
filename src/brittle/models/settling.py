"""Measures what a model does besides answering, and sets its guards to match."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError, some_of
from brittle.core.generators import generator_states
from brittle.models.copying import uncompiled, unless_it_fails
from brittle.models.guarded import Finding, Guarded
from brittle.models.lent import layers_of
from brittle.models.parts import reach
from brittle.models.state import same_draws, state_of, undone

ROUNDING = 0.05  # of the gap between two images' outputs; a scale set for each batch moves less
CONFIRMATIONS = 12  # so that randomness that no seed fixes isn't taken for the batch's doing


def settle(model: Guarded, image: Tensor, alone: bool, quantised: bool = False) -> None:
    """Try the model on one image and on noise. `alone` says that the user wants batches of one."""
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).to(image.device)
    noise = 0.6 * noise.round()  # unlike any image, in its mean, spread and range
    with torch.no_grad(), uncompiled():
        parts = reach(model.network)
        generators = parts.generators
        with same_draws(generators, image.device):
            outputs = _find_restless(model, layers_of(parts), torch.cat([image, noise]))
        if model.restless:
            _find_counts(model, generators, torch.cat([image, noise]))
        _find_batch_effect(model, generators, image, noise, alone, quantised)
        if outputs.shape[1] == 1:
            with same_draws(generators, image.device):
                model.ends_in_sigmoid = _is_a_probability(model, image, noise)


def _find_restless(model: Guarded, layers: Sequence[nn.Module], pixels: Tensor) -> Tensor:
    """Find the layers that a pass changes. To fill a cache once is no change."""
    with undone(layers, counters=True) as snapshots:
        outputs = model.scores(pixels)
        written = [snapshot for snapshot in snapshots if snapshot.was_written()]
        model.restless = [each.module for each in written if not each.was_reshaped()]
        if reshaped := [each.module for each in written if each.was_reshaped()]:
            with undone(reshaped) as again:
                model.scores(1 - pixels)
                model.restless += [each.module for each in again if each.was_written()]
    kinds = some_of(list(dict.fromkeys(type(part).__name__ for part in model.restless)), 3)
    model.findings.append(
        Finding(
            "Does a pass leave the model as it was?",
            f"A pass changed {len(model.restless)} of its {len(layers)} modules.",
            not model.restless,
            f"What a pass changes in {kinds} is undone after it." if kinds else "",
        )
    )
    return outputs


def _find_counts(model: Guarded, generators: Sequence[Any], pixels: Tensor) -> None:
    """Undo its counts of calls as well if they matter, as they do to a running mean."""
    with undone(model.restless, counters=True):
        first, second = (_replay(model, generators, pixels)[0] for _ in range(2))
    model.counts_matter = not first.equal(second)


def _find_batch_effect(
    model: Guarded,
    generators: Sequence[Any],
    image: Tensor,
    noise: Tensor,
    alone: bool,
    quantised: bool,
) -> None:
    """See whether an image's outputs move with its neighbour, and run it alone if that is fair."""
    question = "Is an image's output the same in any batch?"
    batches = [torch.cat(pair) for pair in ((image, image), (image, noise), (noise, noise))]
    found, draws = zip(*(_replay(model, generators, batch) for batch in batches), strict=True)
    mixed, unmixed = found[1], torch.stack([found[0][0], found[2][1]])
    gap = float((mixed[0] - mixed[1]).norm())
    if torch.allclose(mixed, unmixed, rtol=1e-5, atol=1e-5 * gap):
        model.findings.append(Finding(question, "Another neighbour didn't move it.", True))
        return
    again = (
        torch.allclose(_replay(model, generators, batch)[0], outputs, rtol=1e-5, atol=1e-5 * gap)
        for _ in range(CONFIRMATIONS)
        for batch, outputs in zip(batches, found, strict=True)
    )
    if draws[0] != draws[1] or draws[1] != draws[2] or not all(again):
        return  # its draws differ, which hides the answer
    share = float((mixed - unmixed).norm(dim=1).max()) / max(gap, 1e-30)
    measured = f"Another neighbour moved it by {share:.1%} of the gap between two images' outputs."
    layers = reach(model.network).modules
    is_rounding = share < ROUNDING or quantised or any(map(_is_quantised, layers))
    if not alone and (not is_rounding or any(map(_uses_batch_statistics, layers))):
        raise BrittleError(
            f"{model.name} answers for an image according to the other images of its batch, so it "
            f"has no accuracy of its own. {measured} Give its normalisation layers running "
            "statistics, or set the batch size to 1 if it is used on one image at a time."
        )
    model.one_at_a_time = True
    model.findings.append(Finding(question, measured, False, "It is given one image at a time."))


def _replay(model: Guarded, generators: Sequence[Any], pixels: Tensor) -> tuple[Tensor, Any]:
    """The outputs under fixed draws, and a mark of how many draws they took."""
    with same_draws(generators, pixels.device):
        outputs = model(pixels).cpu().double().nan_to_num(0, 0, 0)
        states = [state_of(generator) for generator in generators]
        own = [state.tolist() if isinstance(state, Tensor) else state for state in states]
        return outputs, [generator_states(pixels.device), repr(own)]


def _is_quantised(layer: nn.Module) -> bool:
    kinds = [type(layer), *map(type, layer.parameters(recurse=False))]
    return any("quantiz" in kind.__module__ for kind in kinds) or hasattr(layer, "_packed_params")


def _uses_batch_statistics(layer: nn.Module) -> bool:
    is_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    return is_norm and (layer.training or layer.running_mean is None)


def _is_a_probability(model: Guarded, image: Tensor, noise: Tensor) -> bool:
    """Whether a single output stays from 0 to 1 even far outside the pixels' range."""
    pairs = [(image, noise), (1 - image, 1 - noise), (0 * image, 0 * image + 1)]
    pairs += [(scale * (image - 0.5), scale * (noise - 0.3)) for scale in (-1000, -10, 10, 1000)]
    for pair in pairs:
        with unless_it_fails():  # it may check its input's range
            outputs = model(torch.cat(pair))[:, 1]
            if ((outputs < 0) | (outputs > 1)).any():
                return False
    measured = f"It stayed from 0 to 1 on {2 * len(pairs)} inputs, some far outside that range."
    remedy = "It is read as a probability, and its logit is taken."
    model.findings.append(Finding("Is its single output a logit?", measured, False, remedy))
    return True
