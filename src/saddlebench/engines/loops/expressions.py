"""Elementwise expressions over strided arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


@dataclass(frozen=True, eq=False)
class Buffer:
    dtype: torch.dtype
    element_count: int


class Array(NamedTuple):
    """A strided view of a buffer. As an expression, it loads its elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def allocate_like(cls, example: Tensor) -> Self:
        """Returns a view of a new buffer, with the shape, strides and dtype of `example`."""
        last_index = sum((size - 1) * stride for size, stride in zip(example.shape, example.stride(), strict=True))
        return cls(Buffer(example.dtype, last_index + 1 if example.numel() else 0), (*example.shape,), example.stride())

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    def bind_tensor(self, base: Tensor) -> Tensor:
        """Returns this view of `base`, whose first element is that of the buffer."""
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)

    def apply_view(self, view: Callable[[Tensor], Any]) -> Any:
        """Returns the array, or the list of arrays, that the torch view operator `view` yields."""
        result = view(self.bind_tensor(torch.empty(self.buffer.element_count, dtype=self.dtype, device="meta")))
        views = [result] if isinstance(result, Tensor) else result
        arrays = [Array(self.buffer, (*each.shape,), each.stride(), int(each.storage_offset())) for each in views]
        return arrays[0] if isinstance(result, Tensor) else arrays

    def squeeze_axes(self) -> Array:
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))


class Constant(NamedTuple):
    hexadecimal: str
    """From `float.hex`, so that -0.0 differs from 0.0, and NaN equals itself."""
    dtype: torch.dtype


class Operation(NamedTuple):
    name: str
    dtype: torch.dtype
    operands: tuple[Expression, ...]


type Expression = Array | Constant | Operation


def cast_expression(value: Expression | float, dtype: torch.dtype) -> Expression:
    if isinstance(value, int | float):
        return Constant(float(torch.tensor(value, dtype=torch.float64).to(dtype)).hex(), dtype)
    return value if value.dtype == dtype else Operation("cast", dtype, (value,))


def create_operation(name: str, *operands: Expression | float) -> Operation:
    """Python numbers take the dtype of the last operand that is an expression."""
    dtype = next(operand.dtype for operand in reversed(operands) if not isinstance(operand, int | float))
    typed = tuple(cast_expression(each, dtype) if isinstance(each, int | float) else each for each in operands)
    return Operation(name, torch.bool if name in COMPARISONS else dtype, typed)


def list_terms(expression: Expression) -> list[Expression]:
    """Returns `expression` and all of its subexpressions, with repetitions."""
    operands = expression.operands if isinstance(expression, Operation) else ()
    return [expression, *(term for operand in operands for term in list_terms(operand))]


def list_loads(expression: Expression) -> list[Array]:
    return [term for term in list_terms(expression) if isinstance(term, Array)]


def map_loads(function: Callable[[Array], Array], expression: Expression) -> Expression:
    if isinstance(expression, Operation):
        return expression._replace(operands=tuple(map_loads(function, operand) for operand in expression.operands))
    return function(expression) if isinstance(expression, Array) else expression
