"""The product of a large matrix and a few vectors, one for each worker.

BLAS first packs the matrix, which takes longer than the product. This kernel reads the matrix once, without a copy,
even if both it and its transpose are needed.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product, starmap
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from saddlebench.engines.jit import llvm_builder
from saddlebench.engines.jit.llvm_builder import (
    DOUBLE,
    INDEX,
    INT32,
    POINTER,
    JitLibrary,
    Value,
    define_function,
    emit_blocked_loop,
    emit_call,
    emit_loop,
    emit_multiply_add,
)

_MAX_VECTORS, _MIN_MATRIX_SIDE = 16, 32
_VECTORS_PER_GROUP, _LINES_PER_GROUP = 4, 3
"""A line is a row or a column of the matrix, whichever is contiguous in memory. A block fills 16 registers."""
_PREFETCH_ARGUMENTS = INT32(0), INT32(3), INT32(1)  # Read access, maximum locality, data cache.


def is_skinny_matmul(left: Tensor, right: Tensor) -> bool:
    """Whether this kernel is faster than BLAS, which does not pack for one vector and amortizes packing over many."""
    vector_count, outer_size = sorted((left.shape[1], right.shape[2]))
    is_large = min(outer_size, left.shape[2]) >= _MIN_MATRIX_SIDE
    return left.is_cpu and left.dtype == torch.float64 and is_large and 1 < vector_count <= _MAX_VECTORS


def multiply_skinny_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Returns `torch.bmm(left, right)` up to rounding. The operands must satisfy `is_skinny_matmul`."""
    return multiply_by_shared_matrix([(left, right)])[0]


def multiply_by_shared_matrix(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """Returns `multiply_skinny_matrices` of each pair, in one pass if all multiply one matrix or its transpose."""
    is_swapped = [left.shape[1] > right.shape[2] for left, right in pairs]
    oriented = [(b.mT, a.mT) if swapped else (a, b) for (a, b), swapped in zip(pairs, is_swapped, strict=True)]
    matrices = [right if right.is_contiguous() else right.mT for _, right in oriented]
    matrix = matrices[0]
    if not all(m.is_contiguous() and (m.data_ptr(), m.shape) == (matrix.data_ptr(), matrix.shape) for m in matrices):
        return list(starmap(multiply_skinny_matrices if len(pairs) > 1 else torch.bmm, pairs))
    lefts = [left.contiguous() for left, _ in oriented]
    results = [left.new_zeros(*left.shape[:2], right.shape[2]) for left, right in oriented]
    layouts = tuple((left.shape[1], right.is_contiguous()) for left, right in oriented)
    _, multiply = _compile_matmul(matrix.shape[1], matrix.shape[2], layouts, llvm_builder.get_vector_width())
    multiply(*(tensor.data_ptr() for tensor in (matrix, *lefts, *results)), len(matrix))
    return [result.mT.contiguous() if swapped else result for result, swapped in zip(results, is_swapped, strict=True)]


class _MatrixPointer(NamedTuple):
    builder: Any
    start: Value
    length: int

    def emit_address(self, line: Value, index: Value) -> Value:
        offset = self.builder.add(self.builder.mul(line, INDEX(self.length)), index)
        return self.builder.gep(self.start, [offset], source_etype=DOUBLE)

    def emit_load(self, line: Value, index: Value, count: int) -> Value:
        return self.builder.load(self.emit_address(line, index), typ=ir.VectorType(DOUBLE, count), align=8)

    def emit_prefetched_load(self, line: Value, index: Value, count: int) -> Value:
        """Like `emit_load`, and also prefetches the same index in the next group. A prefetch past the end is safe."""
        next_address = self.emit_address(self.builder.add(line, INDEX(_LINES_PER_GROUP)), index)
        emit_call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [next_address, *_PREFETCH_ARGUMENTS])
        return self.emit_load(line, index, count)

    def emit_store(self, line: Value, index: Value, numbers: Value) -> None:
        self.builder.store(numbers, self.emit_address(line, index), align=8)


@cache
def _compile_matmul(
    lines: int, length: int, layouts: tuple[tuple[int, bool], ...], width: int
) -> tuple[JitLibrary, Any]:
    """Compiles `multiply(matrix, *lefts, *results, batch)`, which adds each product to its result.

    `layouts` has each product's number of vectors, and whether its right operand is the matrix and not its transpose.
    """
    module = ir.Module()
    builder, (*pointers, batch) = define_function(module, "multiply", [POINTER] * (1 + 2 * len(layouts)) + [INDEX])
    shapes = [(lines, length), *((vectors, lines if row_major else length) for vectors, row_major in layouts)]
    shapes += [(vectors, length if row_major else lines) for vectors, row_major in layouts]
    with emit_loop(builder, INDEX(0), batch) as (item, _):
        matrices = []
        for pointer, (rows, columns) in zip(pointers, shapes, strict=True):
            start = builder.gep(pointer, [builder.mul(item, INDEX(rows * columns))], source_etype=DOUBLE)
            matrices.append(_MatrixPointer(builder, start, columns))
        for line_group in _emit_group_loop(builder, lines, _LINES_PER_GROUP):
            for index, (vectors, row_major) in enumerate(layouts, start=1):
                emit_block = _emit_row_sums if row_major else _emit_column_products
                operands = [matrices[index], matrices[0], matrices[index + len(layouts)]]
                for vector_group in _emit_group_loop(builder, vectors, _VECTORS_PER_GROUP):
                    emit_block(operands, vector_group, line_group, width)
    builder.ret_void()
    library = JitLibrary(module)
    return library, library["multiply"]


def _emit_group_loop(builder: Any, total: int, size: int) -> Iterator[list[Value]]:
    for first, count in emit_blocked_loop(builder, total, size):
        yield [builder.add(first, INDEX(i)) for i in range(count)]


def _emit_row_sums(matrices: list[_MatrixPointer], vectors: list[Value], rows: list[Value], width: int) -> None:
    left, right, result = matrices
    builder = left.builder
    factors = [[left.emit_load(vector, row, 1) for row in rows] for vector in vectors]
    for index, count in emit_blocked_loop(builder, right.length, width):
        chunks = [right.emit_prefetched_load(row, index, count) for row in rows]
        broadcast_mask = ir.VectorType(INT32, count)([0] * count)
        for vector, vector_factors in zip(vectors, factors, strict=True):
            total = result.emit_load(vector, index, count)
            for factor, chunk in zip(vector_factors, chunks, strict=True):
                total = emit_multiply_add(builder, builder.shuffle_vector(factor, factor, broadcast_mask), chunk, total)
            result.emit_store(vector, index, total)


def _emit_column_products(
    matrices: list[_MatrixPointer], vectors: list[Value], columns: list[Value], width: int
) -> None:
    left, right, result = matrices
    builder, pairs = left.builder, list(product(vectors, columns))
    full_count, remainder = divmod(right.length, width)
    for first, chunk_count, count in ((0, full_count, width), (full_count * width, remainder, 1)):
        zero = ir.VectorType(DOUBLE, count)([0.0] * count)
        with emit_loop(builder, INDEX(0), INDEX(chunk_count), [zero] * len(pairs)) as (chunk, sums):
            index = builder.add(INDEX(first), builder.mul(chunk, INDEX(count)))
            chunks = [right.emit_prefetched_load(column, index, count) for column in columns]
            factors = product((left.emit_load(vector, index, count) for vector in vectors), chunks)
            sums[:] = [emit_multiply_add(builder, *pair, total) for pair, total in zip(factors, sums, strict=True)]
        reduction = f"llvm.vector.reduce.fadd.v{count}f64"
        for (vector, column), lanes in zip(pairs, sums, strict=True):
            total = builder.load(result.emit_address(vector, column), typ=DOUBLE)
            total = emit_call(builder, reduction, DOUBLE, [total, lanes], fastmath=["reassoc"])
            result.emit_store(vector, column, total)
