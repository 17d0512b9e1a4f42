"""Finds the logits among the things that a network returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brittle.core.errors import BrittleError, is_out_of_memory, some_of


def parts_of(output: Any) -> dict[int | str, Any]:
    """A network's outputs by key or by position, or nothing if it returned a single one."""
    if isinstance(output, Mapping):
        return dict(output)
    # A plain list of rows, or of class numbers, is the whole answer and not a tuple of outputs.
    if isinstance(output, tuple | list) and any(getattr(part, "ndim", 0) > 1 for part in output):
        return dict(enumerate(output)) | getattr(output, "_asdict", dict)()
    return {"logits": output.logits} if hasattr(output, "logits") else {}


def logits_in(output: Any, key: int | str | None) -> Any:
    parts = parts_of(output)
    if key is None:
        usual = parts.get("logits", parts.get(0, output))
        return next(iter(parts.values())) if len(parts) == 1 else usual
    if key not in parts:
        raise BrittleError(f"Its 'output' is {key!r}, but it returns {describe(output)}.")
    return parts[key]


def without_unit_sides(logits: Any) -> Any:
    """A convolutional head leaves its logits as batch × class × 1 × 1."""
    is_map = isinstance(logits, Tensor) and logits.shape[2:] == (1, 1)
    return logits.flatten(1) if is_map else logits


def describe(output: Any) -> str:
    if parts := parts_of(output):
        return some_of([f"{key!r}: {describe(part)}" for key, part in parts.items()])
    return str(tuple(output.shape)) if isinstance(output, Tensor) else type(output).__name__


def is_ambiguous(output: Any) -> bool:
    """Whether this is a tuple in which something after the first item could be the logits."""
    parts = parts_of(output)
    return 0 in parts and "logits" not in parts and bool(_widths(output).keys() - {0})


def find_logits(network: nn.Module, inputs: Tensor, output: Any, classes: int) -> int:
    """The position of the logits in a tuple: the first, unless that is shown to be wrong."""
    widths = _widths(output)
    if len(sized := [i for i, width in widths.items() if max(width, 2) == classes]) == 1:
        return sized[0]
    features = _features(network, inputs, widths)
    if 0 not in features:
        return 0
    rest = [position for position in widths if position not in features]
    if len({widths[position] for position in rest}) > 1:
        raise BrittleError(
            f"It returns a tuple with features first ({describe(output)}). Give the position of "
            "the logits as 'output' in its options."
        )
    return rest[0]


def check_rivals(output: Any, position: Any) -> None:
    """Refuse a tuple in which another item of the same shape gives an image another class."""
    chosen = logits_in(output, position)
    for other in _widths(output):
        if other == position or (rival := output[other]).shape != getattr(chosen, "shape", None):
            continue
        if chosen.shape[1] == 1:  # each is a logit, or else the rival is its sigmoid
            differs = ((chosen > 0) != (rival > 0)) & ~torch.isclose(chosen.sigmoid(), rival)
        else:
            differs = rival.gather(1, chosen.argmax(1, keepdim=True)) < rival.amax(1, keepdim=True)
        if differs.any():
            raise BrittleError(
                f"It returns several sets of logits, and items {position} and {other} give "
                "different answers. Give the position of the right one as 'output' in its options."
            )


def _items(output: Any) -> list[tuple[int, Any]]:
    return [(key, part) for key, part in parts_of(output).items() if isinstance(key, int)]


def tuple_note(output: Any, position: int) -> str:
    sizes = (
        f"{p[0].numel()} values" if isinstance(p, Tensor) and p.ndim else "other"
        for _, p in _items(output)
    )
    return (
        f"It returns a tuple ({', '.join(sizes)}), and item {position} is read as its logits. "
        "Give their position as 'output' in its options to settle this."
    )


def _widths(output: Any) -> dict[int, int]:
    return {
        position: part.shape[1]
        for position, part in _items(output)
        if isinstance(part, Tensor) and part.ndim == 2 and part.is_floating_point()
    }


def _features(network: nn.Module, inputs: Tensor, widths: dict[int, int]) -> set[int]:
    """The positions of the outputs from which a layer of another width computes a later one."""
    layers = {len(weight) for weight in network.parameters() if weight.ndim > 1}
    with torch.enable_grad():
        output = network(inputs[:2].detach().requires_grad_())
        return {
            position
            for position, part in _items(output)
            for other, width in widths.items()
            if width in layers and width != widths.get(position) and _feeds(part, output[other])
        }


def _feeds(source: Any, result: Tensor) -> bool:
    if not (isinstance(source, Tensor) and source.requires_grad and result.requires_grad):
        return False
    try:
        (slope,) = torch.autograd.grad(result.sum(), source, retain_graph=True, allow_unused=True)
    except RuntimeError as error:  # it has no backward pass
        if is_out_of_memory(error):
            raise
        return False
    return slope is not None
