"""Leads a gradient across a step that has none, or a wrong one, by a map fitted to it.

This is BPDA (Athalye et al., 2018), with a fitted map in place of the identity.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from brittle.core.tensors import dot
from brittle.remedies.traced import Place, Sources, Traced

SIDE = 5  # of a kernel
SAMPLES_A_WEIGHT = 100  # or else that kernel has one pixel
MOST_SAMPLES = 20_000
# A gradient that misses this share of a step's real change is replaced, if a bridge misses less.
# Inside a network even a right one misses much, since the changes there are large.
WRONG_BEFORE, WRONG_INSIDE, LESS = 0.3, 0.8, 0.02
CROP = 0.875  # the usual share of a side that is kept after a resize
PIECES = 8  # of a curve
BENT = 0.25  # a curve replaces a line if it misses less than this share of what the line misses
STRAY = 5  # one random direction measures that noise only to within such a factor


class Bridge(NamedTuple):
    source: str  # a field of `Sources`
    weight: Tensor  # a kernel, a slope for each channel, or one for each piece
    view: tuple[float, float] = (1, 1)  # the central share of the pixels' height and width it spans
    knots: Tensor | None = None  # the ends of the pieces, if the step is a curve as a ReLU is
    unexplained: float = 0  # the share of the step's changes that it misses

    def across(self, given: Tensor, sources: Sources) -> Tensor:
        """The same values, with the gradient of the fitted map."""
        if (source := getattr(sources, self.source)) is None:
            return given
        fitted = self.mapped(source, given).to(given.dtype)
        return given.detach() + (fitted - fitted.detach())

    def mapped(self, source: Tensor, like: Tensor) -> Tensor:
        weight = self.weight.to(source.device)
        if self.knots is not None:
            pieces = zip(weight, _pieces(source, self.knots), strict=True)
            curve: Tensor = reduce(torch.add, (slope * piece for slope, piece in pieces))
            return curve.reshape(like.shape)
        if self.source != "pixels" and weight.shape[2:] == (SIDE, SIDE):
            return functional.conv2d(_planes(source), weight, padding="same").reshape(like.shape)
        if self.source != "pixels":
            return (source * weight).reshape(like.shape)
        sized = _viewed(source, _as_image(like, source), self.view)
        return functional.conv2d(sized, weight, padding="same").reshape(like.shape)


@dataclass
class Watched:
    """What each layer was given in one pass, in which each layer's output starts a new graph."""

    inputs: dict[Place, tuple[Tensor, Sources]] = field(default_factory=dict)
    leaves: list[Tensor] = field(default_factory=list)  # the pixels, and then those outputs
    counts: dict[Place, int] = field(default_factory=dict)  # of the leaves before each layer


def watch(module: Callable[[Tensor], Tensor], pixels: Tensor, classes: int) -> Watched:
    watched = Watched(leaves=[pixels.detach().requires_grad_()])

    def before_layer(place: Place, given: Tensor, sources: Sources) -> Tensor:
        watched.inputs[place], watched.counts[place] = (given.clone(), sources), len(watched.leaves)
        return given

    def after_layer(result: Tensor) -> Tensor:
        watched.leaves.append(result.detach().requires_grad_())
        return watched.leaves[-1]

    with (
        torch.enable_grad(),
        Traced(watched.leaves[0], classes, True, True, before_layer, after_layer),
    ):
        module(watched.leaves[0].clone())
    return watched


def find_bridges(base: Watched, others: Sequence[Watched]) -> dict[Place, Bridge]:
    """Bridge each step between two layers whose gradient doesn't tell how its output changes."""
    alike = [other for other in others if other.counts == base.counts]
    bridges = {}
    for place in base.inputs if alike else ():
        missed = _missed_by_the_gradient(place, base, alike[0])
        if missed > (WRONG_BEFORE if base.counts[place] == 1 else WRONG_INSIDE):
            best = min(_fits(place, base, alike), key=attrgetter("unexplained"), default=None)
            if best and best.unexplained < missed - LESS:
                bridges[place] = best
    return bridges


def first_step_misleads(base: Watched, other: Watched) -> bool:
    """Whether the gradient fails to tell how the first layer's input changes between two passes."""
    first = next(iter(base.inputs), None)
    if first is None or first not in other.inputs:
        return False
    return _missed_by_the_gradient(first, base, other) > WRONG_BEFORE


def _missed_by_the_gradient(place: Place, base: Watched, other: Watched) -> float:
    """By what share the gradient is off the change in a layer's input: 1 if there is none."""
    given, count = base.inputs[place][0], base.counts[place]
    change = (other.inputs[place][0] - given).detach()
    if not change.any():
        return 0
    leaves, change = base.leaves[:count], change.float()

    def predicted(direction: Tensor) -> Tensor:
        """Each row's change along this direction, by the gradient."""
        weights = direction.to(given.dtype)
        slopes = torch.autograd.grad(given, leaves, weights, retain_graph=True, allow_unused=True)
        moves = zip(slopes, leaves, other.leaves, strict=False)
        parts = [dot(s, (b - a).detach()).float() for s, a, b in moves if s is not None]
        return sum(parts, change.new_zeros(len(change)))

    across = torch.randn(change.shape, generator=torch.Generator().manual_seed(0)).to(change)
    size = change.square().sum()
    try:
        along = (1 - predicted(change).sum() / size).abs()
        stray = (predicted(across) - dot(across, change)).square().sum() / size
    except RuntimeError:  # it has no graph, or an operation has no backward pass
        return 1
    # A gradient can be right on average, and still be mostly noise.
    return float(along.maximum(stray / STRAY).nan_to_num(1, 1))


@torch.no_grad()
def _fits(place: Place, base: Watched, others: Sequence[Watched]) -> Iterator[Bridge]:
    """A bridge from each source that suits."""
    given, sources = base.inputs[place]
    changes = torch.cat([other.inputs[place][0] - given for other in others]).float()
    for name, source in sources._asdict().items():
        moved = [getattr(other.inputs[place][1], name) for other in others]
        if source is None or any(each is None for each in moved):
            continue
        causes, bridges = torch.cat([each - source for each in moved]).float(), []
        if name != "pixels":
            if causes.numel() == changes.numel():
                bridges = [Bridge(name, _slopes(causes, changes.reshape(causes.shape)))]
            if causes.shape == changes.shape and causes.ndim == 4:  # a filter on every channel
                bridges.append(Bridge(name, _kernel(_planes(causes), _planes(changes))))
        elif changes.ndim == 4 or changes[0].numel() % causes[0, 0].numel() == 0:
            image = _as_image(changes, causes)
            cropped = image.shape[2] / causes.shape[2], image.shape[3] / causes.shape[3]
            # Resized, cropped or padded, resized and cropped, and mirrored.
            for view in dict.fromkeys([(1, 1), cropped, (CROP, CROP), (1, -1)]):
                bridges.append(Bridge(name, _kernel(_viewed(causes, image, view), image), view))
        lines = [_tried(bridge, source, moved, given, changes) for bridge in bridges]
        yield from lines
        if lines and name != "pixels":
            curve = _tried(_curve(name, source, given), source, moved, given, changes)
            if curve.unexplained < BENT * lines[0].unexplained:
                yield curve


def _tried(
    bridge: Bridge, source: Tensor, moved: Sequence[Tensor], like: Tensor, changes: Tensor
) -> Bridge:
    """The bridge, with the share of these changes that it misses."""
    before = bridge.mapped(source.float(), like)
    found = torch.cat([bridge.mapped(each.float(), like) - before for each in moved])
    return bridge._replace(
        unexplained=float((changes - found).square().sum() / changes.square().sum())
    )


def _curve(name: str, source: Tensor, given: Tensor) -> Bridge:
    """The piecewise linear function of least squares, from each value to the one in its place."""
    stride = max(1, source.numel() // MOST_SAMPLES) | 1
    inputs, outputs = (each.flatten()[::stride].cpu().double() for each in (source, given))
    inner = inputs.quantile(torch.arange(1, PIECES).double() / PIECES)
    knots = torch.cat([inner, inner.new_tensor([-torch.inf, 0, torch.inf])]).unique()
    columns = torch.stack([*_pieces(inputs, knots), torch.ones_like(inputs)], 1)
    slopes = torch.linalg.lstsq(columns, outputs[:, None], driver="gelsd").solution[:-1, 0]
    return Bridge(name, slopes.float(), knots=knots)


def _pieces(values: Tensor, knots: Tensor) -> Iterator[Tensor]:
    return (values.clamp(low, high) for low, high in pairwise(knots.tolist()))


def _kernel(sized: Tensor, changes: Tensor) -> Tensor:
    """The convolution of least squares."""
    channels = sized.shape[1]
    samples = changes[:, 0].numel()
    side = SIDE if samples >= SAMPLES_A_WEIGHT * channels * SIDE**2 else 1
    stride = max(1, round((samples / MOST_SAMPLES) ** 0.5)) | 1  # odd, so that it meets no grid
    patches = functional.unfold(sized, side, padding=side // 2, stride=stride)
    inputs = patches.transpose(1, 2).flatten(0, 1).cpu().double()
    outputs = (
        changes[..., ::stride, ::stride].flatten(2).transpose(1, 2).flatten(0, 1).cpu().double()
    )
    solution: Tensor = torch.linalg.lstsq(inputs, outputs, driver="gelsd").solution
    return solution.T.reshape(-1, channels, side, side).float()


def _slopes(causes: Tensor, changes: Tensor) -> Tensor:
    """The slope of least squares in each channel."""
    others = [axis for axis in range(causes.ndim) if axis != 1]
    spread = causes.square().sum(others, keepdim=True).clamp_min(1e-30)
    return ((causes * changes).sum(others, keepdim=True) / spread).cpu()


def _planes(maps: Tensor) -> Tensor:
    return maps.reshape(-1, 1, *maps.shape[2:])


def _as_image(values: Tensor, pixels: Tensor) -> Tensor:
    return values if values.ndim == 4 else values.reshape(len(values), -1, *pixels.shape[2:])


def _viewed(pixels: Tensor, like: Tensor, view: tuple[float, float]) -> Tensor:
    """That part of the pixels, at the size of `like`."""
    if pixels.shape[2:] == like.shape[2:] and view == (1, 1):
        return pixels
    matrix = pixels.new_tensor([[view[1], 0, 0], [0, view[0], 0]]).expand(len(pixels), 2, 3)
    grid = functional.affine_grid(matrix, [*pixels.shape[:2], *like.shape[2:]], False)
    return functional.grid_sample(pixels, grid, align_corners=False)
