"""Lowers the supported torch operators to scalar operations. torch's decompositions reduce other operators to these.

Signatures follow ATen's, so an overload that is not covered fails instead of being misinterpreted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from operator import add, and_, ge, gt, invert, le, lt, methodcaller, mul, neg, or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saddlebench.engines.fused.guards import guard_index, guard_sort_ties
from saddlebench.engines.fused.scalar_graph import Operand, Scalar

Scalars = NDArray[Any]
Dims = int | Sequence[int] | None

MAX_UNROLLED_ENTRIES = 144


def _is_nan(x: Scalar) -> Scalar:
    return x.ne(x)


def _select_extremum(compare: Callable[[Scalar, Scalar], Scalar], x: Scalar, other: Scalar) -> Scalar:
    """Propagates NaN, as torch does. If `other` is a constant, this compiles to one instruction."""
    is_other_selected = compare(other, x)
    if math.isnan(other.constant):
        is_other_selected |= _is_nan(other)
    return is_other_selected.select(other, x)


_maximum, _minimum = partial(_select_extremum, gt), partial(_select_extremum, lt)


def _lower_clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _lower_power(x: Scalar, exponent: Scalar) -> Scalar:
    """Special-cases the same exponents as torch."""
    match exponent.constant:
        case 1 | 2 | 3 as power:
            return reduce(mul, [x] * int(power))
        case 0.5:
            return x.apply_op("sqrt")
        case -0.5 | -1 | -2 as negative:
            return 1 / _lower_power(x, x.graph.to_scalar(-negative))
    return x.apply_op("pow", exponent)


def _lower_remainder(x: Scalar, divisor: Scalar) -> Scalar:
    remainder = x.apply_op("fmod", divisor)
    return (remainder.ne(0) & (remainder < 0).ne(divisor < 0)).select(remainder + divisor, remainder)


def _lower_floor_divide(x: Scalar, divisor: Scalar) -> Scalar:
    remainder = x.apply_op("fmod", divisor)
    quotient = ((x - remainder) / divisor).apply_op("rint") - (remainder.ne(0) & (remainder < 0).ne(divisor < 0))
    return divisor.eq(0).select(x / divisor, quotient)


def _apply_scale(x: Scalar, alpha: Scalar | None) -> Scalar:
    return x if alpha is None or alpha.constant == 1 else x * alpha


_FUNCTIONS = ("sqrt", "floor", "ceil", "trunc", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh")

ELEMENTWISE: dict[str, Callable[..., Operand]] = {
    **{name: methodcaller("apply_op", name) for name in _FUNCTIONS},
    **{"mul": mul, "neg": neg, "lt": lt, "le": le, "gt": gt, "ge": ge, "eq": Scalar.eq, "ne": Scalar.ne},
    **{"logical_and": and_, "logical_or": or_, "logical_not": invert, "isnan": _is_nan, "where": Scalar.select},
    **{"maximum": _maximum, "minimum": _minimum, "clamp": _lower_clamp},
    **{"pow": _lower_power, "remainder": _lower_remainder, "floor_divide": _lower_floor_divide},
    "add": lambda x, other, alpha=None: x + _apply_scale(other, alpha),
    "sub": lambda x, other, alpha=None: x - _apply_scale(other, alpha),
    "rsub": lambda x, other, alpha=None: other - _apply_scale(x, alpha),
    "div": lambda x, other: x / other,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply_op("sqrt"),
    "abs": methodcaller("apply_op", "fabs"),
    "round": methodcaller("apply_op", "rint"),
    "sign": lambda x: (x > 0) - (x < 0),
}


def _sum_scalars(terms: Sequence[Scalar]) -> Scalar:
    """Sums short chains, which fuse into multiply-adds, in a tree, which allows instruction-level parallelism."""
    middle = len(terms) // 2
    return reduce(add, terms) if len(terms) <= 5 else _sum_scalars(terms[:middle]) + _sum_scalars(terms[middle:])


def _find_extremum(compare: Callable[[Scalar, Scalar], Scalar], row: Sequence[Scalar]) -> tuple[Scalar, Operand]:
    """Returns the first extreme value of `row` and its index."""
    best: tuple[Scalar, Operand] = row[0], 0
    for position, x in enumerate(row[1:], start=1):
        better = compare(x, best[0]) | (_is_nan(x) & ~_is_nan(best[0]))
        best = better.select(x, best[0]), better.select(position, best[1])
    return best


def _create_reduction(combine: Callable[[list[Scalar]], object]) -> Callable[..., Scalars]:
    """The caller reshapes the result to torch's shape, so `keepdim` is ignored."""

    def reduce_dimensions(x: Scalars, dim: Dims = None, keepdim: bool = False) -> Scalars:
        x = np.atleast_1d(x)
        dims = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
        rows = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(-1, math.prod(x.shape[d] for d in dims))
        return np.array([combine(list(row)) for row in rows], dtype=object)

    return reduce_dimensions


def _lower_variance(x: Scalars, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Scalars:
    def reduce_row(row: list[Scalar]) -> Scalar:
        mean = _sum_scalars(row) / len(row)
        return _sum_scalars([(value - mean) * (value - mean) for value in row]) / max(0, len(row) - correction)

    return _create_reduction(reduce_row)(x, dim)


def _create_indexed_reduction(compare: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., object]:
    def reduce_with_indices(x: Scalars, dim: int | None = None, keepdim: bool = False) -> object:
        values, positions = _create_reduction(partial(_find_extremum, compare))(x, dim).T
        return values if dim is None else (values, positions)

    return reduce_with_indices


def list_comparators(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's merge exchange: a sorting network of about size log(size)^2 / 4 pairs."""
    powers = [1 << bit for bit in reversed(range((size - 1).bit_length()))]
    for p in powers:
        for distance, side in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            yield from ((i, i + distance) for i in range(size - distance) if i & p == side)


def _lower_sort(x: Scalars, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Scalars, ...]:
    """Always stable, with NaN as the largest value. Without `stable`, torch may order ties differently."""

    def sort_row(row: Scalars) -> Scalars:
        pairs = [(value, value.graph.to_scalar(position)) for position, value in enumerate(row)]
        for i, j in list_comparators(len(row)):
            (a, a_index), (b, b_index) = pairs[i], pairs[j]
            low, high = (b, a) if descending else (a, b)
            swap = ~((low <= high) | _is_nan(high)) | (((high <= low) | _is_nan(low)) & (b_index < a_index))
            pairs[i] = swap.select(b, a), swap.select(b_index, a_index)
            pairs[j] = swap.select(a, b), swap.select(a_index, b_index)
        if not stable:
            guard_sort_ties([value for value, _ in pairs], [index for _, index in pairs])
        return np.array(pairs, dtype=object)

    axis = dim % x.ndim
    return tuple(np.moveaxis(np.apply_along_axis(sort_row, axis, x), axis + 1, 0))


def _find_memory_layout(x: Scalars) -> tuple[int, ...] | None:
    """Returns the first slot and the strides if `x` consists of evenly spaced `common` inputs, and None otherwise."""
    nodes = [scalar.node for scalar in x.flat]
    if any(node.op != "common" for node in nodes):
        return None
    slots = np.array([node.detail[0] for node in nodes]).reshape(x.shape)
    strides = [np.unique(np.diff(slots, axis=axis)).tolist() or [0] for axis in range(x.ndim)]
    if any(len(axis_strides) > 1 for axis_strides in strides):
        return None
    return int(slots.flat[0]), *(axis_strides[0] for axis_strides in strides)


def _lower_matmul(a: Scalars, b: Scalars) -> Any:
    """A large matrix of the problem is multiplied by a loop. Every other product is unrolled."""
    for matrix, vectors, transposed in ((a, b.T, True), (b.T, a, False)):
        if matrix.ndim == 2 and matrix.size > MAX_UNROLLED_ENTRIES and (memory_layout := _find_memory_layout(matrix)):
            graph, rows = matrix.flat[0].graph, len(matrix)
            products = [graph.add_node("product", *x, detail=(*memory_layout, rows)) for x in np.atleast_2d(vectors)]
            entries = [[graph.add_node("entry", product, detail=(i,)) for i in range(rows)] for product in products]
            return np.array(entries, dtype=object).T if transposed else np.array(entries, dtype=object)
    return np.matmul(a, b)


def _select_element(choices: Sequence[Scalar], position: Scalar, *, allow_negative: bool = False) -> Scalar:
    """Returns `choices[position]`: a load for evenly spaced inputs, and otherwise a chain of selects."""
    guard_index(position, -len(choices) if allow_negative else 0, len(choices))
    if not math.isnan(position.constant):
        return choices[int(position.constant)]
    if allow_negative:
        position = (position < 0).select(position + len(choices), position)
    if len(choices) > 4 and (memory_layout := _find_memory_layout(np.array(choices, dtype=object))):
        # Where torch would raise, this must still not read outside the tensor.
        safe_position = ((position >= 0) & (position < len(choices))).select(position, 0)
        return position.graph.add_node("gather", safe_position, detail=memory_layout)
    selected = choices[0]
    for index in range(1, len(choices)):
        selected = position.eq(index).select(choices[index], selected)
    return selected


def _lower_index_select(x: Scalars, dim: int, index: Scalars, *, allow_negative: bool = False) -> Scalars:
    def select_elements(row: Scalars) -> Scalars:
        selected = [_select_element(list(row), position, allow_negative=allow_negative) for position in index.flat]
        return np.array(selected, dtype=object)

    return np.apply_along_axis(select_elements, dim, x)


def _lower_index(x: Scalars, indices: list[Scalars | None]) -> Scalars:
    ((dim, index),) = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    return _lower_index_select(x, dim, index, allow_negative=True)


def _get_row(x: Scalars, coordinates: tuple[int, ...], dim: int) -> Scalars:
    """Returns a view of the elements of `x` along `dim` that pass through `coordinates`."""
    return x[tuple(slice(None) if axis == dim % len(coordinates) else i for axis, i in enumerate(coordinates))]


def _lower_gather(x: Scalars, dim: int, index: Scalars) -> Scalars:
    selected = [_select_element(list(_get_row(x, key, dim)), position) for key, position in np.ndenumerate(index)]
    return np.array(selected, dtype=object)


def _lower_scatter(x: Scalars, dim: int, index: Scalars, source: Scalars) -> Scalars:
    x = x.copy()
    for coordinates, position in np.ndenumerate(index):
        row = _get_row(x, coordinates, dim)
        guard_index(position, 0, len(row))
        row[:] = [position.eq(i).select(source[coordinates], old) for i, old in enumerate(row)]
    return x


STRUCTURED: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("mm", "mv", "bmm", "dot"), _lower_matmul),
    "sum": _create_reduction(_sum_scalars),
    "mean": _create_reduction(lambda row: _sum_scalars(row) / len(row)),
    "var": _lower_variance,
    "prod": _create_reduction(partial(reduce, mul)),
    "any": _create_reduction(partial(reduce, or_)),
    "amax": _create_reduction(partial(reduce, _maximum)),
    "amin": _create_reduction(partial(reduce, _minimum)),
    "argmax": _create_reduction(lambda row: _find_extremum(gt, row)[1]),
    "argmin": _create_reduction(lambda row: _find_extremum(lt, row)[1]),
    "max": _create_indexed_reduction(gt),
    "min": _create_indexed_reduction(lt),
    "cumsum": lambda x, dim: np.apply_along_axis(lambda row: np.array([*accumulate(row)], dtype=object), dim, x),
    "sort": _lower_sort,
    "index": _lower_index,
    "index_select": _lower_index_select,
    "gather": _lower_gather,
    "scatter": _lower_scatter,
}
