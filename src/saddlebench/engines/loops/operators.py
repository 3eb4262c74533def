"""Lowers the operators that are not elementwise: sums, products, concatenations and gathers.

A rule takes the graph's values, the array that is allocated for the result, and the operator's arguments. It returns
that array or another expression, or None to leave the call to torch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from saddlebench.engines.jit.skinny_matmul import is_skinny_matmul, multiply_by_shared_matrix
from saddlebench.engines.loops.expressions import Array, Expression, cast_expression, create_operation
from saddlebench.engines.loops.graph_values import GraphValues
from saddlebench.engines.loops.nodes import get_example
from saddlebench.engines.loops.schedule import Loop, TorchCall

_MAX_LOOPED_PRODUCT = 1024
"""Up to this many multiplications per matrix, a loop replaces the BLAS call."""


def _sum_terms(values: GraphValues, result: Array, terms: Expression, shape: Sequence[int], axes: Any) -> Array:
    """Sums `terms`, of shape `shape`, over `axes`, or over all axes if there are none."""
    summed = {axis % max(1, len(shape)) for axis in axes or range(len(shape))}
    kept_shape = [1 if axis in summed else size for axis, size in enumerate(shape)]
    target = result.apply_view(lambda tensor: tensor.view(kept_shape).expand(shape))
    values.schedule.add_step(Loop({target: terms}, is_sum=True))
    return result


def _store_slice(values: GraphValues, target: Array, source: Node | float) -> None:
    values.schedule.add_step(Loop({target: _lower_copy(values, target, source)}))


def _lower_sum(values: GraphValues, result: Array, source: Node, dim: Any = None, *_: Any, **__: Any) -> Expression:
    terms = cast_expression(values.get_expression(source), result.dtype)
    return _sum_terms(values, result, terms, get_example(source).shape, dim)


def _lower_mean(values: GraphValues, result: Array, source: Node, dim: Any = None, *_: Any, **__: Any) -> Expression:
    term_count = get_example(source).numel() // result.buffer.element_count
    return create_operation("fdiv", _lower_sum(values, result, source, dim), term_count)


def _lower_norm(
    values: GraphValues, result: Array, source: Node, ord: float = 2, dim: Any = None, *_: Any, **__: Any
) -> Expression | None:
    if ord != 2:
        return None
    value = cast_expression(values.get_expression(source), result.dtype)
    squares = create_operation("fmul", value, value)
    return create_operation("sqrt", _sum_terms(values, result, squares, get_example(source).shape, dim))


def _lower_product(values: GraphValues, result: Array, left: Node, right: Node) -> Expression:
    (batch, rows, inner), columns = get_example(left).shape, result.shape[2]
    if inner == 1:
        return create_operation("fmul", *(values.get_expression(each, result.shape) for each in (left, right)))
    arrays, shape = [values.get_array(left), values.get_array(right)], (batch, rows, inner, columns)
    if 1 in (rows, columns) or rows * inner * columns <= _MAX_LOOPED_PRODUCT:
        first = arrays[0].apply_view(lambda tensor: tensor.unsqueeze(3).expand(shape))
        second = arrays[1].apply_view(lambda tensor: tensor.unsqueeze(1).expand(shape))
        return _sum_terms(values, result, create_operation("fmul", first, second), shape, [2])
    if is_skinny_matmul(get_example(left), get_example(right)):
        matrix = arrays[0] if rows > columns else arrays[1]
        values.schedule.add_mergeable_call(matrix.buffer, TorchCall(_multiply_skinny, arrays, [result]))
    else:
        values.schedule.add_step(TorchCall(_multiply_matrices, arrays, [result]))
    return result


def _multiply_matrices(left: Tensor, right: Tensor, result: Tensor) -> None:
    torch.bmm(left, right, out=result)


def _multiply_skinny(*tensors: Tensor) -> None:
    """Takes the two operands of each product, and then the results."""
    operands, results = tensors[: len(tensors) // 3 * 2], tensors[len(tensors) // 3 * 2 :]
    products = multiply_by_shared_matrix(list(zip(operands[::2], operands[1::2], strict=True)))
    for result, product in zip(results, products, strict=True):
        result.copy_(product)


def _lower_cat(values: GraphValues, result: Array, sources: Sequence[Node], dim: int = 0) -> Expression:
    sizes = [get_example(source).shape[dim] for source in sources]
    for source, target in zip(sources, result.apply_view(lambda tensor: tensor.split(sizes, dim)), strict=True):
        _store_slice(values, target, source)
    return result


def _lower_stack(values: GraphValues, result: Array, sources: Sequence[Node], dim: int = 0) -> Expression:
    for source, target in zip(sources, result.apply_view(lambda tensor: tensor.unbind(dim)), strict=True):
        _store_slice(values, target, source)
    return result


def _embed_node(values: GraphValues, result: Array, source: Node, interior: Array, fill: float = 0) -> Expression:
    _store_slice(values, result, fill)
    _store_slice(values, interior, source)
    return result


def _lower_pad(
    values: GraphValues, result: Array, source: Node, pad: Sequence[int], value: float = 0
) -> Expression | None:
    if any(width < 0 for width in pad):
        return None
    interior = result
    for index, start in enumerate(pad[::2]):
        length = get_example(source).shape[-1 - index]
        interior = interior.apply_view(partial(torch.narrow, dim=-1 - index, start=start, length=length))
    return _embed_node(values, result, source, interior, value)


def _lower_view_backward(
    view: Callable[..., Tensor], values: GraphValues, result: Array, gradient: Node, _: Any, *arguments: int
) -> Expression:
    return _embed_node(values, result, gradient, result.apply_view(lambda tensor: view(tensor, *arguments)))


def _lower_index(values: GraphValues, result: Array, source: Node, indices: Sequence[Any]) -> Expression | None:
    """numpy copies whole rows, and is several times faster than torch at this."""
    if len(indices) != 1 or get_example(indices[0]).dtype != torch.int64 or not get_example(source).is_contiguous():
        return None
    values.schedule.add_step(TorchCall(_take_rows, [values.get_array(source), values.get_array(*indices)], [result]))
    return result


def _take_rows(source: Tensor, indices: Tensor, result: Tensor) -> None:
    np.take(source.numpy(), indices.numpy(), axis=0, out=result.numpy())


def _lower_copy(values: GraphValues, result: Array, source: Node | float, **_: Any) -> Expression:
    return cast_expression(values.get_expression(source) if isinstance(source, Node) else source, result.dtype)


def _lower_fill(number: float, _: GraphValues, result: Array, *__: Any, **___: Any) -> Expression:
    return cast_expression(number, result.dtype)


FLOAT_OPERATOR_RULES: dict[str, Callable[..., Expression | None]] = {
    "sum": _lower_sum,
    "mean": _lower_mean,
    "linalg_vector_norm": _lower_norm,
    "bmm": _lower_product,
    "cat": _lower_cat,
    "stack": _lower_stack,
    "constant_pad_nd": _lower_pad,
    "select_backward": partial(_lower_view_backward, torch.select),
    "slice_backward": partial(_lower_view_backward, torch.ops.aten.slice.Tensor),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), _lower_copy),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), partial(_lower_fill, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_lower_fill, 1)),
    **dict.fromkeys(("full", "full_like"), lambda _, result, __, number, **___: cast_expression(number, result.dtype)),
}
"""For a result of dtype float32 or float64."""

OPERATOR_RULES: dict[str, Callable[..., Expression | None]] = {"index": _lower_index}
