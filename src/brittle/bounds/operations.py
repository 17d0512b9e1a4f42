"""Writes each supported operation exactly, as affine functions and ReLUs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils._pytree import tree_map_only

from brittle.bounds.affine import Affine, Matrix, Vector, stacked
from brittle.bounds.tracing import Step, Unsupported, Value


class Builder:
    """Follows a trace. Each tensor becomes an `Affine` with a row for each of its elements."""

    def __init__(self, pixels: int, most_weights: int) -> None:
        self.values = {0: Affine.of_source(0, pixels)}  # by step
        self.layers: list[Affine] = []  # the input of each layer of ReLUs
        self.most_weights = most_weights

    def of(self, value: Any) -> Affine:
        if isinstance(value, Value):
            return self.values[value.step]
        return Affine({}, _numbers(value).ravel())

    def relu(self, inputs: Affine) -> Affine:
        self.layers.append(inputs)
        return Affine.of_source(len(self.layers), len(inputs))

    def product(self, matrix: Matrix, inputs: Affine, offset: Vector | float = 0.0) -> Affine:
        """Apply a layer, unless merging it with the layers before it takes too much memory."""
        uses = np.bincount(matrix.indices, minlength=len(inputs))
        size = sum(layer.size for layer in self.layers)
        for w in inputs.weights.values():
            whole = matrix.shape[0] * w.shape[1]
            size += min(whole, uses @ np.diff(w.indptr)) if sparse.issparse(w) else whole
        check_size(size, self.most_weights)
        return inputs.then(matrix, offset)


def check_size(weights: int, most: int) -> None:
    if weights > most:
        raise Unsupported(
            f"is too large: it has at least {weights / 1e6:,.0f} million connections between "
            f"neurons, and the memory for a proof holds {most / 1e6:,.0f} million"
        )


def connections(step: Step) -> int:
    """How many entries the step's matrix has, if it is a convolution or a linear layer."""
    given = step.arguments
    if step.name == "convolution":
        return step.result.shape.numel() * math.prod(given["weight"].shape[1:])
    return step.result.shape.numel() * given["mat2"].shape[0] if "mat2" in given else 0


def _unchanged(builder: Builder, step: Step) -> Affine:
    return builder.of(step.arguments["self"])


def _moved(builder: Builder, step: Step) -> Affine:
    """Apply the operation to the elements' numbers, to see where each one goes."""
    parts = [Affine({}, np.array([float(step.arguments.get("value", 0))]))]  # 0 is the padding

    def numbered(tensor: Value | Tensor) -> Tensor:
        first = sum(map(len, parts))
        parts.append(builder.of(tensor))
        return torch.arange(first, first + len(parts[-1]), dtype=torch.float64).view(tensor.shape)

    given = {key: 0 if key == "value" else each for key, each in step.arguments.items()}
    moved = tree_map_only((Value, Tensor), numbered, given.pop(next(iter(given))))
    numbers = step.operation(moved, **_constants(step, given)).long().numpy().ravel()
    return stacked(parts)[numbers]


def _sum_of_two(builder: Builder, step: Step) -> Affine:
    given, shape = step.arguments, step.result.shape
    first, second = (_broadcast(builder, given[key], shape) for key in ("self", "other"))
    if step.name == "rsub":
        first, second = second, first
    factor = given["alpha"] if step.name == "add" else -given["alpha"]
    return first + _scaled(second, np.full(len(second), float(factor)))


def _scaling(builder: Builder, step: Step) -> Affine:
    value, factor = step.arguments["self"], step.arguments.get("other", -1)
    if step.name == "mul" and isinstance(factor, Value):
        value, factor = factor, value
    if isinstance(factor, Value) or step.arguments.get("rounding_mode"):
        raise Unsupported(f"uses {step.name} other than to scale by a constant")
    factors = np.broadcast_to(_numbers(factor), step.result.shape).ravel()
    inputs = _broadcast(builder, value, step.result.shape)
    return _scaled(inputs, 1 / factors if step.name == "div" else factors)


def _reduction(builder: Builder, step: Step) -> Affine:
    value, outputs = step.arguments["self"], step.result.shape.numel()
    axes = [axis % len(value.shape) for axis in step.arguments.get("dim") or ()]
    kept = [1 if axis in axes or not axes else n for axis, n in enumerate(value.shape)]
    rows = np.broadcast_to(np.arange(outputs).reshape(kept), value.shape).ravel()
    weights = np.full(len(rows), outputs / len(rows) if step.name == "mean" else 1.0)
    matrix = sparse.csr_array((weights, (rows, np.arange(len(rows)))))
    return builder.product(matrix, builder.of(value))


def _linear(builder: Builder, step: Step) -> Affine:
    given = dict(step.arguments)
    value = given.pop("mat1" if step.name == "addmm" else "self")
    given = _constants(step, given)
    weight = given.get("alpha", 1) * _numbers(given["mat2"]).T
    bias = np.broadcast_to(given.get("beta", 1) * _numbers(given.get("self", 0)), step.result.shape)
    matrix = sparse.block_diag([sparse.csr_array(weight)] * value.shape[0], format="csr")
    return builder.product(matrix, builder.of(value), bias.ravel())


def _batch_norm(builder: Builder, step: Step) -> Affine:
    given = dict(step.arguments)
    value = given.pop("input")
    if _constants(step, given).get("training"):
        raise Unsupported("normalises by the statistics of its batch or image")
    factor = 1 / np.sqrt(_numbers(given["running_var"]) + given.get("eps", given.get("epsilon")))
    if given["weight"] is not None:
        factor = factor * _numbers(given["weight"])
    offset = -factor * _numbers(given["running_mean"])
    if given["bias"] is not None:
        offset = offset + _numbers(given["bias"])
    factor, offset = (_for_each_channel(each, value.shape) for each in (factor, offset))
    return _scaled(builder.of(value), factor) + Affine({}, offset)


def _convolution(builder: Builder, step: Step) -> Affine:
    given = dict(step.arguments)
    value = given.pop("input")
    weight = _numbers(_constants(step, given)["weight"])
    if given["transposed"] or weight.ndim != 4:
        raise Unsupported("uses a convolution that is transposed, or not in two dimensions")
    windows = _windows(step, value, weight.shape[2:])
    (positions, _), area = windows.shape, math.prod(value.shape[2:])
    filters, depth = weight.shape[:2]
    # Each array below is indexed by the position, the input channel and the place in the window.
    columns = windows[:, None] + area * np.arange(depth)[:, None]
    inside = np.broadcast_to(windows[:, None] >= 0, columns.shape)
    taps = np.broadcast_to(np.arange(weight[0].size).reshape(depth, -1), columns.shape)[inside]
    groups = np.arange(filters) // (filters // given["groups"])
    indices = columns[inside].astype(np.int32) + (groups * depth * area).astype(np.int32)[:, None]
    ends = np.cumsum([0, *np.tile(inside.sum((1, 2)), filters)]).astype(np.int32)
    entries = weight.reshape(filters, -1)[:, taps].ravel(), indices.ravel(), ends
    matrix = sparse.csr_array(entries, (filters * positions, math.prod(value.shape[1:])))
    if value.shape[0] > 1:  # an exported graph may need a larger batch
        matrix = sparse.block_diag([matrix] * value.shape[0], format="csr")
    bias = np.zeros(filters) if given["bias"] is None else _numbers(given["bias"])
    return builder.product(matrix, builder.of(value), _for_each_channel(bias, step.result.shape))


def _resampling(builder: Builder, step: Step) -> Affine:
    """Average pooling and resizing mix rows and columns separately, so probe each in turn."""
    given = dict(step.arguments)
    value = given.pop("self")
    *channels, height, width = value.shape

    def response(images: Tensor) -> Vector:
        mixed: Tensor = step.operation(images.double()[:, None].contiguous(), **given)
        return mixed[:, 0].numpy()

    down = response(torch.eye(height)[:, :, None].expand(-1, -1, width))[:, :, 0].T
    across = response(torch.eye(width)[:, None].expand(-1, height, -1))[:, 0].T
    one_channel = sparse.kron(sparse.csr_array(down / down[0].sum()), sparse.csr_array(across))
    matrix = sparse.block_diag([one_channel] * math.prod(channels), format="csr")
    return builder.product(matrix, builder.of(value))


def _max_pooling(builder: Builder, step: Step) -> Affine:
    """Compare the elements in pairs, since max(a, b) is a + relu(b − a)."""
    value = step.arguments["self"]
    windows = _windows(step, value, _pair(step.arguments["kernel_size"]))
    windows = np.where(windows < 0, windows.max(1, keepdims=True), windows)  # padding never wins
    if (windows < 0).any():
        raise Unsupported("has a pooling window that lies wholly in its padding")
    starts = np.arange(0, value.shape.numel(), math.prod(value.shape[-2:]))[:, None]
    rivals = [builder.of(value)[(starts + place).ravel()] for place in windows.T]
    count = len(rivals[0])
    while pairs := len(rivals) // 2:
        first, second = stacked(rivals[:pairs]), stacked(rivals[pairs : 2 * pairs])
        larger = first + builder.relu(second - first)
        winners = [larger[pair * count : (pair + 1) * count] for pair in range(pairs)]
        rivals = winners + rivals[2 * pairs :]
    return rivals[0]


def _windows(step: Step, value: Value, kernel: Any) -> Vector:
    """For each output position, the positions in one channel that it reads; −1 is padding."""
    given = step.arguments
    stride, padding, dilation = map(
        _pair, (given["stride"] or kernel, given["padding"], given["dilation"])
    )
    (height, width), sides = value.shape[-2:], step.result.shape[-2:]
    rows, columns = (
        np.arange(sides[i])[:, None] * stride[i] - padding[i] + np.arange(kernel[i]) * dilation[i]
        for i in range(2)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return np.where(inside, rows * width + columns, -1).reshape(math.prod(sides), -1)


def _pair(sizes: Any) -> Vector:
    return np.broadcast_to(sizes, 2)


def _constants(step: Step, arguments: dict[str, Any]) -> dict[str, Any]:
    if any(isinstance(each, Value) for each in arguments.values()):
        raise Unsupported(f"uses {step.name} with weights that depend on the image")
    return arguments


def _numbers(constant: Any) -> Vector:
    return torch.as_tensor(constant, dtype=torch.float64).numpy()


def _for_each_channel(numbers: Vector, shape: torch.Size) -> Vector:
    return np.broadcast_to(numbers.reshape(-1, *[1] * (len(shape) - 2)), shape).ravel()


def _broadcast(builder: Builder, value: Any, shape: torch.Size) -> Affine:
    rows, own_shape = builder.of(value), getattr(value, "shape", ())
    if own_shape == shape:
        return rows
    return rows[np.broadcast_to(np.arange(len(rows)).reshape(own_shape), shape).ravel()]


def _scaled(rows: Affine, factors: Vector) -> Affine:
    return rows.then(sparse.diags_array(factors, format="csr"))


# By the names of ATen's operations, without their outer underscores.
_NAMES: dict[Callable[[Builder, Step], Affine], str] = {
    _unchanged: "view unsafe_view reshape_alias squeeze unsqueeze alias detach clone to_copy",
    _moved: "permute transpose t flip expand repeat slice select index_select cat stack "
    "constant_pad_nd reflection_pad2d replication_pad2d",
    _sum_of_two: "add sub rsub",
    _scaling: "mul div neg",
    _reduction: "sum mean",
    _linear: "addmm mm",
    _batch_norm: "batch_norm batch_norm_legit_no_training cudnn_batch_norm miopen_batch_norm",
    _convolution: "convolution",
    _resampling: "avg_pool2d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d "
    "upsample_bilinear2d_aa upsample_bicubic2d upsample_bicubic2d_aa",
    _max_pooling: "max_pool2d max_pool2d_with_indices",
    lambda builder, step: builder.relu(_unchanged(builder, step)): "relu",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
