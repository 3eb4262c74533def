"""Emits the attacks and aggregators of `engines.byzantine` as loops. Unrolled, they would take seconds to compile."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from saddlebench.engines import byzantine
from saddlebench.engines.fused.lowering import list_comparators
from saddlebench.engines.jit.llvm_builder import INDEX, Value, emit_call, emit_lookup, emit_loop, emit_multiply_add
from saddlebench.schema.cell_spec import Aggregation

MAX_MESSAGE_ENTRIES = 2**12
"""The limit on the size of all workers' messages, which are stored on the stack."""


class AggregationSpec(NamedTuple):
    """The detail of an `aggregate` node."""

    label: int
    rule: Aggregation
    workers: int
    attack_position: int
    """The position of the Gaussian attack's first number in the phase's noise."""
    bucket_position: int
    """The same for the uniform numbers that shuffle the workers."""


@dataclass(frozen=True)
class VectorMatrix:
    """A row-major matrix of SIMD vectors, whose lanes are seeds."""

    builder: Any
    vector: Any
    address: Value
    column_count: int

    def _emit_address(self, row: Value, column: Value) -> Value:
        offset = self.builder.add(self.builder.mul(row, INDEX(self.column_count)), column)
        return self.builder.gep(self.address, [offset], source_etype=self.vector)

    def __getitem__(self, key: tuple[Value, Value]) -> Value:
        return self.builder.load(self._emit_address(*key), typ=self.vector)

    def __setitem__(self, key: tuple[Value, Value], value: Value) -> None:
        self.builder.store(value, self._emit_address(*key))


_FIRST_ROW = INDEX(0)


class AggregationEmitter:
    """The caller stores each worker's row in `messages`, and then calls `emit_aggregate`."""

    def __init__(self, builder: Any, vector: Any, spec: AggregationSpec, message_size: int, noise: Value) -> None:
        self._builder, self._vector, self._spec, self._size, self._noise = builder, vector, spec, message_size, noise
        self.messages = self._allocate_matrix(spec.workers, message_size)

    def emit_aggregate(self) -> Value:
        """Returns the address of the result."""
        rule, matrix, row_count = self._spec.rule, self.messages, self._spec.workers
        if rule.attack is not None:
            self._emit_attack()
        center, ordered, trim_count = self._allocate_matrix(1, self._size), matrix, 0
        if rule.aggregator != "mean":
            if rule.bucket_size > 1:
                row_count = math.ceil(row_count / rule.bucket_size)
                matrix = self._emit_bucket_means(row_count)
            ordered, trim_count = self._emit_sort(matrix, row_count), byzantine.count_trimmed_rows(rule, row_count)
        with self._iterate(self._size) as column:
            center[_FIRST_ROW, column] = self._emit_column_mean(ordered, column, trim_count, row_count - trim_count)
        if rule.aggregator == "geometric-median":
            with self._iterate(byzantine.WEISZFELD_ITERATIONS):
                self._emit_weiszfeld_step(matrix, row_count, center)
        return center.address

    def _emit_attack(self) -> None:
        builder, messages, (_, rule, workers, position, _) = self._builder, self.messages, self._spec
        honest_count = workers - rule.byzantine
        noise = self._view_noise(position)
        with self._iterate(self._size) as column:
            mean = self._emit_column_mean(messages, column, 0, honest_count)
            if rule.attack == "alie":
                squares = self._emit_squared_norm(honest_count, lambda row: builder.fsub(messages[row, column], mean))
                deviation = self._emit_sqrt(builder.fdiv(squares, self._splat(honest_count - 1)))
                shift = builder.fmul(self._splat(byzantine.compute_alie_deviations(workers, rule.byzantine)), deviation)
            with self._iterate(rule.byzantine) as attacker:
                row = builder.add(attacker, INDEX(honest_count))
                match rule.attack:
                    case "sign-flip":
                        attack = builder.fneg(messages[row, column])
                    case "gaussian":
                        attack = builder.fmul(self._splat(byzantine.GAUSSIAN_ATTACK_DEVIATION), noise[attacker, column])
                    case "ipm":
                        attack = builder.fmul(self._splat(-byzantine.IPM_ATTACK_FACTOR), mean)
                    case "alie":
                        attack = builder.fsub(mean, shift)
                messages[row, column] = attack

    def _emit_bucket_means(self, bucket_count: int) -> VectorMatrix:
        """A worker's bucket is the rank of its uniform number, modulo `bucket_count`."""
        builder, workers, keys = self._builder, self._spec.workers, self._view_noise(self._spec.bucket_position)
        members, means = self._allocate_matrix(bucket_count, workers), self._allocate_matrix(bucket_count, self._size)
        with self._iterate(workers) as worker:
            with emit_loop(builder, INDEX(0), INDEX(workers), [self._splat(0)]) as (other, rank):
                pair = keys[_FIRST_ROW, other], keys[_FIRST_ROW, worker]
                is_less, is_at_most = (builder.fcmp_ordered(operator, *pair) for operator in ("<", "<="))
                precedes = builder.select(builder.icmp_signed("<", other, worker), is_at_most, is_less)
                increased = builder.fadd(rank[0], self._convert_to_float(precedes))
                wraps = builder.fcmp_ordered("==", increased, self._splat(bucket_count))
                rank[0] = builder.select(wraps, self._splat(0), increased)
            with emit_loop(builder, INDEX(0), INDEX(bucket_count), rank) as (bucket, offset):
                members[bucket, worker] = self._convert_to_float(builder.fcmp_ordered("==", offset[0], self._splat(0)))
                offset[0] = builder.fsub(offset[0], self._splat(1))
        with self._iterate(bucket_count) as bucket:
            self._emit_weighted_mean(members, self.messages, workers, means, bucket)
        return means

    def _emit_sort(self, matrix: VectorMatrix, row_count: int) -> VectorMatrix:
        """Returns a copy with each column in ascending order, and NaN last."""
        builder, ordered = self._builder, self._allocate_matrix(row_count, self._size)
        with self._iterate(row_count) as row, self._iterate(self._size) as column:
            ordered[row, column] = matrix[row, column]
        pairs = list(list_comparators(row_count))
        with self._iterate(len(pairs)) as pair:
            low, high = (
                emit_lookup(builder, f"comparators_{row_count}_{end}", INDEX, [rows[end] for rows in pairs], pair)
                for end in (0, 1)
            )
            with self._iterate(self._size) as column:
                a, b = ordered[low, column], ordered[high, column]
                is_ordered = builder.or_(builder.fcmp_ordered("<=", a, b), builder.fcmp_unordered("!=", b, b))
                ordered[low, column] = builder.select(is_ordered, a, b)
                ordered[high, column] = builder.select(is_ordered, b, a)
        return ordered

    def _emit_weiszfeld_step(self, matrix: VectorMatrix, row_count: int, center: VectorMatrix) -> None:
        builder, weights, floor = (
            self._builder,
            self._allocate_matrix(1, row_count),
            self._splat(byzantine.MIN_DISTANCE),
        )
        with self._iterate(row_count) as row:
            distance = self._emit_sqrt(
                self._emit_squared_norm(self._size, lambda i: builder.fsub(matrix[row, i], center[_FIRST_ROW, i]))
            )
            clamped = builder.select(builder.fcmp_ordered("<", distance, floor), floor, distance)
            weights[_FIRST_ROW, row] = builder.fdiv(self._splat(1), clamped)
        self._emit_weighted_mean(weights, matrix, row_count, center, _FIRST_ROW)

    def _emit_weighted_mean(
        self, weights: VectorMatrix, matrix: VectorMatrix, row_count: int, result: VectorMatrix, index: Value
    ) -> None:
        """Row `index` of `result` is the mean of the rows of `matrix`, weighted by row `index` of `weights`."""
        builder = self._builder
        total_weight = self._emit_sum(0, row_count, lambda row: weights[index, row])
        with self._iterate(self._size) as column:
            with emit_loop(builder, INDEX(0), INDEX(row_count), [self._splat(0)]) as (row, total):
                total[0] = emit_multiply_add(builder, weights[index, row], matrix[row, column], total[0])
            result[index, column] = builder.fdiv(total[0], total_weight)

    def _emit_column_mean(self, matrix: VectorMatrix, column: Value, start: int, stop: int) -> Value:
        total = self._emit_sum(start, stop, lambda row: matrix[row, column])
        return self._builder.fdiv(total, self._splat(stop - start))

    def _emit_squared_norm(self, size: int, emit_element: Callable[[Value], Value]) -> Value:
        return self._emit_sum(0, size, lambda index: self._builder.fmul(*[emit_element(index)] * 2))

    def _emit_sum(self, start: int, stop: int, emit_term: Callable[[Value], Value]) -> Value:
        with emit_loop(self._builder, INDEX(start), INDEX(stop), [self._splat(0)]) as (index, total):
            total[0] = self._builder.fadd(total[0], emit_term(index))
        return total[0]

    def _emit_sqrt(self, value: Value) -> Value:
        return emit_call(self._builder, f"llvm.sqrt.v{self._vector.count}f64", self._vector, [value])

    def _convert_to_float(self, condition: Value) -> Value:
        return self._builder.select(condition, self._splat(1), self._splat(0))

    def _splat(self, number: float) -> Value:
        return self._vector([float(number)] * self._vector.count)

    @contextmanager
    def _iterate(self, count: int) -> Iterator[Value]:
        with emit_loop(self._builder, INDEX(0), INDEX(count)) as (index, _):
            yield index

    def _allocate_matrix(self, row_count: int, column_count: int) -> VectorMatrix:
        with self._builder.goto_entry_block():
            address = self._builder.alloca(self._vector, row_count * column_count)
        return VectorMatrix(self._builder, self._vector, address, column_count)

    def _view_noise(self, position: int) -> VectorMatrix:
        address = self._builder.gep(self._noise, [INDEX(position)], source_etype=self._vector)
        return VectorMatrix(self._builder, self._vector, address, self._size)
