"""Affine functions of a network's pixels and ReLUs, held as matrices of float64."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

Vector = NDArray[Any]
Matrix = Any  # a NumPy array, or SciPy's compressed rows
PIXELS = 0  # the source that is the image. Source k is the output of the k-th layer of ReLUs.
DENSE_SHARE = 0.25  # a matrix with more entries than this is quicker as a plain array
# The time of one multiplication, with two sparse matrices and with one, as a multiple of none.
SPARSE_COST, HALF_SPARSE_COST = 50, 8
ENTRIES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Affine:
    """Each row's value is its bias, plus its weights times the values of each source."""

    weights: dict[int, Matrix]
    bias: Vector

    @classmethod
    def of_source(cls, source: int, width: int) -> Self:
        return cls({source: sparse.eye_array(width, format="csr")}, np.zeros(width))

    def __len__(self) -> int:
        return len(self.bias)

    def __call__(self, sources: Sequence[Vector]) -> Vector:
        return sum((w @ sources[source] for source, w in self.weights.items()), self.bias)

    def __getitem__(self, rows: Any) -> "Affine":
        return Affine({source: w[rows] for source, w in self.weights.items()}, self.bias[rows])

    def __add__(self, other: "Affine") -> "Affine":
        weights = self.weights | other.weights
        for source in self.weights.keys() & other.weights:
            weights[source] = self.weights[source] + other.weights[source]
        return Affine(weights, self.bias + other.bias)

    def __neg__(self) -> "Affine":
        return Affine({source: -w for source, w in self.weights.items()}, -self.bias)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + -other

    def then(self, matrix: Matrix, offset: Vector | float = 0.0) -> "Affine":
        """The function `matrix @ self + offset`."""
        weights = {source: _product(matrix, w) for source, w in self.weights.items()}
        return Affine(weights, matrix @ self.bias + offset)

    def without(self, source: int) -> "Affine":
        return Affine({s: w for s, w in self.weights.items() if s != source}, self.bias)

    @property
    def size(self) -> int:
        """How many weights it stores."""
        return sum(int(w.size) for w in self.weights.values())


def compact(matrix: Matrix) -> Matrix:
    if not sparse.issparse(matrix):
        return matrix
    rows, columns = matrix.shape
    return matrix.toarray() if matrix.nnz > DENSE_SHARE * rows * columns else matrix.tocsr()


def _product(left: Matrix, right: Matrix) -> Matrix:
    """Multiply as plain arrays, if they fit and skipping the zeros would save no time."""
    (rows, inner), columns = left.shape, right.shape[1]
    if sparse.issparse(right) and inner * max(rows, columns) <= ENTRIES_AT_ONCE:
        if sparse.issparse(left):
            cost = SPARSE_COST * np.diff(right.indptr)[left.indices].sum()
        else:
            cost = HALF_SPARSE_COST * rows * right.nnz
        if cost > (rows + HALF_SPARSE_COST) * inner * columns:
            return dense(left) @ dense(right)
    return compact(left @ right)


def dense(matrix: Matrix) -> Vector:
    array: Vector = matrix.toarray() if sparse.issparse(matrix) else matrix
    return array


def with_values(matrix: Matrix, change: Any) -> Matrix:
    """Apply a function that keeps 0 at 0 to each entry."""
    if not sparse.issparse(matrix):
        return change(matrix)
    # SciPy sorts a matrix's indices in place, which would scramble any other that shared them.
    places = matrix.indices.copy(), matrix.indptr.copy()
    return sparse.csr_array((change(matrix.data), *places), matrix.shape)


def by_column(matrix: Matrix, factors: Vector) -> Matrix:
    if sparse.issparse(matrix):
        return with_values(matrix, lambda values: values * factors[matrix.indices])
    return matrix * factors


def stacked(parts: Sequence[Affine]) -> Affine:
    """The rows of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    widths = {source: w.shape[1] for part in parts for source, w in part.weights.items()}
    weights = {}
    for source, width in widths.items():
        blocks = [part.weights.get(source, (len(part), width)) for part in parts]
        weights[source] = compact(sparse.vstack(list(map(sparse.csr_array, blocks)), format="csr"))
    return Affine(weights, np.concatenate([part.bias for part in parts]))
