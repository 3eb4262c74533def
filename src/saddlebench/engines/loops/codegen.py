"""Compiles loops to vectorized native code. The vector lengths are fixed, so rounding does not depend on the CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from saddlebench.engines.jit.llvm_builder import (
    INDEX,
    INT32,
    POINTER,
    JitLibrary,
    Value,
    define_function,
    emit_blocked_loop,
    emit_call,
    emit_loop,
)
from saddlebench.engines.loops.expressions import (
    COMPARISONS,
    Array,
    Buffer,
    Constant,
    Expression,
    cast_expression,
    list_loads,
)
from saddlebench.engines.loops.schedule import Loop

_BYTE = ir.IntType(8)
_MEMORY_TYPES = {
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
    torch.int64: INDEX,
    torch.uint8: _BYTE,
    torch.bool: _BYTE,
}
_VECTOR_LENGTH, _SUM_VECTOR_LENGTH = 8, 32
"""A sum needs several registers of partial sums to hide the latency of addition."""
_MAX_FLOAT32_TERMS = 8192
"""A longer sum in one lane is accumulated in float64."""
_MAX_CACHED_KERNELS = 4096

_kernel_cache: dict[str, Callable[..., None]] = {}


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each array of the loop."""


def list_arrays(loop: Loop, temporaries: set[Buffer]) -> list[Array]:
    """Returns the arrays whose addresses the loop's kernel takes, as one table. The stored ones are first."""
    loads = (load for expression in loop.stores.values() for load in list_loads(expression))
    return [array for array in dict.fromkeys((*loop.stores, *loads)) if array.buffer not in temporaries]


def compile_loops(loops: Sequence[Loop], temporaries: set[Buffer]) -> list[Callable[..., None]]:
    """Returns a kernel for each loop. Loops that differ only in their addresses share one, within the process."""
    keys = [_describe_loop(loop, temporaries) for loop in loops]
    kernels = {key: kernel for key in keys if (kernel := _kernel_cache.get(key))}
    missing = {key: loop for key, loop in zip(keys, loops, strict=True) if key not in kernels}
    if missing:
        module = ir.Module()
        for index, loop in enumerate(missing.values()):
            _KernelEmitter(module, f"loop{index}", loop, list_arrays(loop, temporaries)).emit_kernel()
        library = JitLibrary(module)
        kernels |= {key: library[f"loop{index}"] for index, key in enumerate(missing)}
        if len(_kernel_cache) > _MAX_CACHED_KERNELS:
            _kernel_cache.clear()
        _kernel_cache.update(kernels)
    return [kernels[key] for key in keys]


def _describe_loop(loop: Loop, temporaries: set[Buffer]) -> str:
    indices = {array: index for index, array in enumerate(list_arrays(loop, set()))}

    def describe_expression(expression: Expression) -> object:
        if isinstance(expression, Array):
            return indices[expression]
        if isinstance(expression, Constant):
            return expression
        return expression.name, expression.dtype, list(map(describe_expression, expression.operands))

    layouts = [(array.dtype, array.shape, array.strides, array.buffer in temporaries) for array in indices]
    return repr((loop.is_sum, layouts, list(map(describe_expression, loop.stores.values()))))


def _order_axes(arrays: Sequence[Array]) -> list[_Axis]:
    """Merges contiguous axes, and moves the one that vectorizes best to the end."""
    axes = [_Axis(size, tuple(array.strides[i] for array in arrays)) for i, size in enumerate(arrays[0].shape)]
    merged: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.strides, reverse=True):
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    if not merged:
        return [_Axis(1, (1,) * len(arrays))]

    def estimate_cost(axis: _Axis) -> float:
        """Per element. A strided access and a horizontal sum each cost about one instruction per lane."""
        scalar_count = sum(stride > 1 for stride in axis.strides) + (axis.strides[0] == 0) * 4 / axis.size
        return scalar_count + len(arrays) / min(axis.size, _VECTOR_LENGTH)

    merged.append(merged.pop(min(reversed(range(len(merged))), key=lambda index: estimate_cost(merged[index]))))
    return merged


class _KernelEmitter:
    """The last axis is the vector axis. `offsets` has each array's offset at the current indices."""

    def __init__(self, module: Any, name: str, loop: Loop, arrays: Sequence[Array]) -> None:
        self._builder, (table,) = define_function(module, name, [POINTER])
        self._loop, self._indices = loop, {array: index for index, array in enumerate(arrays)}
        entries = (self._builder.gep(table, [INDEX(index)], source_etype=POINTER) for index in range(len(arrays)))
        self._pointers = [self._builder.load(entry, typ=POINTER) for entry in entries]
        *self._outer_axes, self._vector_axis = _order_axes(arrays)

    def emit_kernel(self) -> None:
        offsets = [INDEX(0)] * len(self._pointers)
        kept_axes = [axis for axis in self._outer_axes if axis.strides[0]]
        self._emit_nest(kept_axes, offsets, [], self._emit_sums if self._loop.is_sum else self._emit_stores)
        self._builder.ret_void()

    def _advance_offsets(self, offsets: list[Value], axis: _Axis, index: Value) -> list[Value]:
        builder = self._builder
        return [
            builder.add(offset, builder.mul(index, INDEX(stride))) if stride else offset
            for offset, stride in zip(offsets, axis.strides, strict=True)
        ]

    def _emit_nest(
        self, axes: Sequence[_Axis], offsets: list[Value], carried: list[Value], emit_body: Callable[..., list[Value]]
    ) -> list[Value]:
        if not axes:
            return emit_body(offsets, *carried)
        with emit_loop(self._builder, INDEX(0), INDEX(axes[0].size), carried) as (index, values):
            values[:] = self._emit_nest(axes[1:], self._advance_offsets(offsets, axes[0], index), values, emit_body)
        return values

    def _emit_stores(self, offsets: list[Value]) -> list[Value]:
        for start, length in emit_blocked_loop(self._builder, self._vector_axis.size, _VECTOR_LENGTH):
            block_offsets = self._advance_offsets(offsets, self._vector_axis, start)
            values: dict[Expression, Value] = {}
            for array, expression in self._loop.stores.items():
                values[array] = self._emit_expression(expression, block_offsets, length, values)
                if array in self._indices:
                    self._emit_store(array, block_offsets, values[array])
        return []

    def _emit_sums(self, offsets: list[Value]) -> list[Value]:
        builder, (target,), vector_axis = self._builder, self._loop.stores, self._vector_axis
        summed_axes = [axis for axis in self._outer_axes if not axis.strides[0]]
        if vector_axis.strides[0]:
            for start, length in emit_blocked_loop(builder, vector_axis.size, _SUM_VECTOR_LENGTH):
                block_offsets = self._advance_offsets(offsets, vector_axis, start)
                self._emit_store(target, block_offsets, self._emit_partial_sums(summed_axes, block_offsets, length))
            return []
        block_count, remainder = divmod(vector_axis.size, _SUM_VECTOR_LENGTH)
        blocks = _Axis(block_count, tuple(stride * _SUM_VECTOR_LENGTH for stride in vector_axis.strides))
        partial_sums = []
        if block_count:
            partial_sums.append(self._emit_partial_sums([*summed_axes, blocks], offsets, _SUM_VECTOR_LENGTH))
        if remainder:
            tail_offsets = self._advance_offsets(offsets, vector_axis, INDEX(vector_axis.size - remainder))
            partial_sums.append(self._emit_partial_sums(summed_axes, tail_offsets, remainder))
        first, *others = map(self._emit_horizontal_sum, partial_sums)
        self._emit_store(target, offsets, builder.fadd(first, *others) if others else first)
        return []

    def _emit_partial_sums(self, axes: Sequence[_Axis], offsets: list[Value], length: int) -> Value:
        ((target, terms),) = self._loop.stores.items()

        dtype = torch.float64 if math.prod(axis.size for axis in axes) > _MAX_FLOAT32_TERMS else target.dtype

        def emit_addition(offsets: list[Value], total: Value) -> list[Value]:
            return [
                self._builder.fadd(total, self._emit_expression(cast_expression(terms, dtype), offsets, length, {}))
            ]

        (sums,) = self._emit_nest(axes, offsets, [_create_vector(dtype, length, 0.0)], emit_addition)
        return sums if dtype == target.dtype else _emit_operation(self._builder, "cast", target.dtype, [sums])

    def _emit_horizontal_sum(self, vector: Value) -> Value:
        """Adds pairwise, and returns a vector of length 1."""
        while (length := vector.type.count) > 1:
            half, zeros = (length + 1) // 2, vector.type(None)
            halves = (ir.VectorType(INT32, half)(list(range(start, start + half))) for start in (0, half))
            vector = self._builder.fadd(*(self._builder.shuffle_vector(vector, zeros, lanes) for lanes in halves))
        return vector

    def _emit_addresses(self, array: Array, offsets: list[Value], length: int) -> list[Value]:
        """Returns one address for a contiguous or broadcast access, and otherwise that of each lane."""
        index = self._indices[array]
        stride, gep = (
            self._vector_axis.strides[index],
            partial(self._builder.gep, source_etype=_MEMORY_TYPES[array.dtype]),
        )
        start = gep(self._pointers[index], [offsets[index]])
        return [gep(start, [INDEX(lane * stride)]) for lane in range(length)] if stride > 1 else [start]

    def _emit_load(self, array: Array, offsets: list[Value], length: int) -> Value:
        builder, element_type = self._builder, _MEMORY_TYPES[array.dtype]
        addresses, stride = (
            self._emit_addresses(array, offsets, length),
            self._vector_axis.strides[self._indices[array]],
        )
        vector = ir.VectorType(element_type, length)(None)
        if stride == 1:
            vector = builder.load(addresses[0], typ=vector.type, align=1)
        else:
            for lane, address in enumerate(addresses):
                vector = builder.insert_element(vector, builder.load(address, typ=element_type), INT32(lane))
            if stride == 0:
                vector = builder.shuffle_vector(vector, vector, ir.VectorType(INT32, length)(None))
        return builder.icmp_unsigned("!=", vector, vector.type(None)) if array.dtype == torch.bool else vector

    def _emit_store(self, array: Array, offsets: list[Value], vector: Value) -> None:
        builder, length = self._builder, vector.type.count
        if array.dtype == torch.bool:
            vector = builder.zext(vector, ir.VectorType(_BYTE, length))
        addresses = self._emit_addresses(array, offsets, length)
        for lane, address in enumerate(addresses):
            value = builder.extract_element(vector, INT32(lane)) if len(addresses) > 1 else vector
            builder.store(value, address, align=1)

    def _emit_expression(
        self, expression: Expression, offsets: list[Value], length: int, values: dict[Expression, Value]
    ) -> Value:
        if expression not in values:
            if isinstance(expression, Array):
                value = self._emit_load(expression, offsets, length)
            elif isinstance(expression, Constant):
                value = _create_vector(expression.dtype, length, float.fromhex(expression.hexadecimal))
            else:
                operands = [self._emit_expression(each, offsets, length, values) for each in expression.operands]
                value = _emit_operation(self._builder, expression.name, expression.dtype, operands)
            values[expression] = value
        return values[expression]


def _create_vector(dtype: torch.dtype, length: int, number: float) -> Value:
    return ir.VectorType(_MEMORY_TYPES[dtype], length)([number] * length)


def _emit_operation(builder: Any, name: str, dtype: torch.dtype, operands: Sequence[Value]) -> Value:
    first = operands[0]
    if name in COMPARISONS:
        return (builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered)(COMPARISONS[name], *operands)
    result_type = ir.VectorType(_MEMORY_TYPES[dtype], first.type.count)
    if name == "cast":
        conversions = {"float": builder.fpext, "double": builder.fptrunc, "i64": builder.sitofp}
        return conversions.get(str(first.type.element), builder.uitofp)(first, result_type)
    if name in ("sqrt", "fabs"):
        return emit_call(builder, f"llvm.{name}.v{first.type.count}f{8 * dtype.itemsize}", result_type, operands)
    if name in ("maximum", "minimum"):
        is_better = builder.fcmp_ordered(">" if name == "maximum" else "<", *operands)
        return builder.select(builder.or_(is_better, builder.fcmp_unordered("uno", first, first)), *operands)
    return getattr(builder, name)(*operands)
