"""Compiles a `KernelProgram` to machine code.

A tile is some seeds with all their workers, stored as a sequence of SIMD vectors. A vector holds `together` adjacent
workers of each of its seeds. A phase loops over the vectors once for each collective, and once more for its stores.

The noise of a sync interval is its step quota, the random operands of each step, and those of `sync`.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir

from saddlebench.engines.fused.aggregation_codegen import AggregationEmitter, AggregationSpec
from saddlebench.engines.fused.matvec_codegen import emit_product
from saddlebench.engines.fused.program import KernelProgram, PhaseGraph
from saddlebench.engines.fused.scalar_graph import Node, traverse_postorder
from saddlebench.engines.jit.llvm_builder import (
    DOUBLE,
    INDEX,
    INT32,
    POINTER,
    JitLibrary,
    Value,
    define_function,
    emit_call,
    emit_lookup,
    emit_loop,
    emit_multiply_add,
    find_vector_function,
)

_INT1 = ir.IntType(1)
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_INTRINSICS = frozenset(("sqrt", "fabs", "floor", "ceil", "trunc", "rint"))


class SimdLayout(NamedTuple):
    """A vector has `width` lanes, and holds `together` adjacent workers of each of its seeds."""

    width: int
    together: int


class KernelFrame(NamedTuple):
    """The arguments of a phase function. `noise_stride` is the distance between the noise of consecutive vectors."""

    common: Value
    private: Value
    noise: Value
    quota: Value
    vector_count: Value
    noise_stride: Value
    step: Value
    interval: Value


class Kernel(NamedTuple):
    run_init: Callable[..., None]
    """Takes the fields of `KernelFrame`."""
    run_start: Callable[..., None] | None
    """The same, if the program has that phase."""
    run_intervals: Callable[..., None]
    """Takes the fields of `KernelFrame`, then interval_count, step_count, step_size, interval_size and with_sync."""
    library: JitLibrary


_FRAME_TYPES = (*[POINTER] * 4, *[INDEX] * 4)


@lru_cache(maxsize=64)
def compile_kernel(program: KernelProgram, layout: SimdLayout) -> Kernel:
    module = ir.Module()
    init = program.init._replace(stores=program.init.stores + program.hoisted)
    hoisted = {index: slot for slot, index in program.hoisted}
    _PhaseEmitter(module, "init", program, layout, {}).emit_phase(init)
    for name, phase in (("start", program.start), ("step", program.step), ("sync", program.sync)):
        if phase is not None:
            _PhaseEmitter(module, name, program, layout, hoisted).emit_phase(phase)
    _emit_step_loop(module, ir.VectorType(DOUBLE, layout.width))
    library = JitLibrary(module)
    return Kernel(library["init"], None if program.start is None else library["start"], library["intervals"], library)


def _emit_step_loop(module: Any, vector: Any) -> None:
    builder, arguments = define_function(module, "intervals", (*_FRAME_TYPES, *[INDEX] * 5))
    frame = KernelFrame(*arguments[:8])
    interval_count, step_count, step_size, interval_size, with_sync = arguments[8:]
    with emit_loop(builder, INDEX(0), interval_count) as (i, _):
        quota = builder.gep(frame.noise, [builder.mul(i, interval_size)], source_etype=vector)

        def call_phase(phase: str, k: Value) -> None:
            noise = builder.gep(quota, [builder.add(INDEX(1), builder.mul(k, step_size))], source_etype=vector)
            step = builder.add(frame.step, builder.add(builder.mul(i, step_count), k))
            interval = builder.add(frame.interval, i)
            builder.call(module.globals[phase], frame._replace(noise=noise, quota=quota, step=step, interval=interval))

        with emit_loop(builder, INDEX(0), step_count) as (k, _):
            call_phase("step", k)
        with builder.if_then(builder.trunc(with_sync, _INT1)):
            call_phase("sync", step_count)
    builder.ret_void()


class _PhaseEmitter:
    def __init__(
        self, module: Any, name: str, program: KernelProgram, layout: SimdLayout, hoisted: dict[int, int]
    ) -> None:
        self._program, self._layout, self._hoisted = program, layout, hoisted
        self._nodes, self._vector = program.nodes, ir.VectorType(DOUBLE, layout.width)
        self._builder, arguments = define_function(module, name, _FRAME_TYPES)
        self._frame = self._cursor = KernelFrame(*arguments)
        self._alignment = 8 * layout.width
        self._builder.function.attributes.alignstack = self._alignment
        self._totals: dict[int, Value] = {}
        self._values: dict[int, Value] = {}
        self._message_slots = dict(program.message_slots)

    def emit_phase(self, phase: PhaseGraph) -> None:
        builder, vector_count = self._builder, self._frame.vector_count
        # Each loop recomputes the values that it needs, which is valid because only the last loop stores the carry.
        for totals in phase.collectives:
            if totals and totals[0] in self._message_slots:
                self._store_messages(totals)
                continue
            if totals and self._nodes[totals[0]].op == "aggregate":
                self._totals[totals[0]] = self._emit_aggregate(self._nodes[totals[0]])
                continue
            with emit_loop(builder, INDEX(0), vector_count, [self._emit_constant(0)] * len(totals)) as (vector, sums):
                self._select_vector(vector)
                for i, index in enumerate(totals):
                    sums[i] = builder.fadd(sums[i], self._emit_float(self._nodes[index].args[0]))
            self._totals.update(zip(totals, map(self._reduce_lanes, sums), strict=True))
        changed = [(slot, index) for slot, index in phase.stores if self._nodes[index] != Node("private", (), (slot,))]
        load_nodes = {node.detail[0]: index for index, node in enumerate(self._nodes) if node.op == "private"}
        with emit_loop(builder, INDEX(0), vector_count) as (vector, _):
            self._select_vector(vector)
            for slot, index in changed:
                value = self._emit_float(index)
                if slot in load_nodes:
                    self._get_value(load_nodes[slot])  # A later store may still need the old value.
                builder.store(value, self._emit_address(self._cursor.private, INDEX(slot)), align=self._alignment)
        builder.ret_void()

    def _emit_aggregate(self, node: Node) -> Value:
        spec = AggregationSpec(*node.detail)
        emitter = AggregationEmitter(self._builder, self._vector, spec, len(node.args), self._frame.noise)
        with emit_loop(self._builder, INDEX(0), self._frame.vector_count) as (worker, _):
            self._select_vector(worker)
            for column, operand in enumerate(node.args):
                emitter.messages[worker, INDEX(column)] = self._emit_float(operand)
        return emitter.emit_aggregate()

    def _store_messages(self, mixes: tuple[int, ...]) -> None:
        with emit_loop(self._builder, INDEX(0), self._frame.vector_count) as (vector, _):
            self._select_vector(vector)
            for index in mixes:
                address = self._emit_address(self._cursor.private, INDEX(self._message_slots[index]))
                self._builder.store(self._emit_float(self._nodes[index].args[0]), address, align=self._alignment)

    def _emit_mix(self, index: int) -> Value:
        """Emits one loop over the neighbors for all `mix` nodes of a collective."""
        builder, rows = self._builder, self._program.mixing_rows
        members = [i for i in self._message_slots if self._nodes[i].detail == self._nodes[index].detail]
        neighbors, weights = map(list, zip(*chain.from_iterable(rows), strict=True))
        first = builder.mul(self._vector_index, INDEX(len(rows[0])))
        stop, zeros = builder.add(first, INDEX(len(rows[0]))), [self._emit_constant(0)] * len(members)
        with emit_loop(builder, first, stop, zeros) as (entry, sums):
            neighbor = emit_lookup(builder, "neighbors", INDEX, neighbors, entry)
            slots = self._emit_address(
                self._frame.private, builder.mul(neighbor, INDEX(self._program.worker_slot_count))
            )
            weight = emit_lookup(builder, "weights", DOUBLE, weights, entry)
            factor = self._emit_per_lane(lambda _: weight)
            for position, member in enumerate(members):
                message = self._load_vector(slots, INDEX(self._message_slots[member]))
                sums[position] = emit_multiply_add(builder, factor, message, sums[position])
        self._values.update(zip(members, sums, strict=True))
        return self._values[index]

    def _select_vector(self, vector: Value) -> None:
        self._vector_index = vector
        frame, noise_offset = self._frame, self._builder.mul(vector, self._frame.noise_stride)
        self._values = dict(self._totals)
        self._cursor = frame._replace(
            private=self._emit_address(
                frame.private, self._builder.mul(vector, INDEX(self._program.worker_slot_count))
            ),
            noise=self._emit_address(frame.noise, noise_offset),
            quota=self._emit_address(frame.quota, noise_offset),
        )

    def _reduce_lanes(self, partial_sum: Value) -> Value:
        builder, width = self._builder, self._layout.width
        for bit in range(self._layout.together.bit_length() - 1):
            shuffle_mask = ir.VectorType(INT32, width)([lane ^ (1 << bit) for lane in range(width)])
            partial_sum = builder.fadd(partial_sum, builder.shuffle_vector(partial_sum, partial_sum, shuffle_mask))
        return partial_sum

    def _get_value(self, root: int) -> Value:
        if self._nodes[root].op == "common":
            return self._load_volatile(self._nodes[root].detail[0])
        if root not in self._values:
            for index in traverse_postorder(self._nodes, [root], self._is_ready):
                if index not in self._values and self._nodes[index].op != "common":
                    self._values[index] = self._emit_node(index)
        return self._values[root]

    def _is_ready(self, index: int) -> bool:
        return index in self._values or index in self._hoisted or self._nodes[index].op in ("batch_sum", "mix")

    def _emit_float(self, index: int) -> Value:
        value = self._get_value(index)
        return value if value.type == self._vector else self._builder.select(value, *map(self._emit_constant, (1, 0)))

    def _emit_boolean(self, index: int) -> Value:
        value = self._get_value(index)
        if value.type != self._vector:
            return value
        return self._builder.fcmp_unordered("!=", value, self._emit_constant(0))

    def _emit_node(self, index: int) -> Value:
        builder, (op, args, detail) = self._builder, self._nodes[index]
        if index in self._hoisted:
            return self._load_vector(self._cursor.private, INDEX(self._hoisted[index]))
        if not args:
            return self._load_input(self._nodes[index])
        if op == "batch_sum":
            return self._emit_batch_sum(index)
        if op == "mix":
            return self._emit_mix(index)
        if op == "entry":
            return self._load_vector(self._get_value(args[0]), INDEX(detail[0]))
        if op == "select":
            return builder.select(self._emit_boolean(args[0]), *map(self._emit_float, args[1:]))
        if op in ("and", "or", "not"):
            return getattr(builder, f"{op}_")(*map(self._emit_boolean, args))
        operands = [self._emit_float(arg) for arg in args]
        if op == "product":
            matrix = self._emit_address(self._cursor.common, INDEX(detail[0]))
            return emit_product(builder, matrix, detail[1:3], detail[3], operands)
        if op in _ARITHMETIC:
            flags = [] if index in self._program.uncontracted else ["contract"]
            return getattr(builder, _ARITHMETIC[op])(*operands, flags=flags)
        if op in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[op], *operands)
        if op == "ne":
            return builder.fcmp_unordered("!=", *operands)
        if op == "neg":
            return builder.fneg(*operands)
        if op == "gather":
            return self._emit_gather(operands[0], *detail)
        if op in _INTRINSICS:
            return emit_call(builder, f"llvm.{op}.v{self._layout.width}f64", self._vector, operands)
        if symbol := find_vector_function(op, len(operands), self._layout.width):
            return emit_call(builder, symbol, self._vector, operands)
        return self._emit_per_lane(
            lambda lane: emit_call(builder, op, DOUBLE, [builder.extract_element(x, lane) for x in operands])
        )

    def _load_input(self, node: Node) -> Value:
        op, detail = node.op, node.detail
        if op == "constant":
            return self._emit_constant(float.fromhex(str(detail[0])))
        if op in ("step", "interval"):
            number = self._builder.sitofp(getattr(self._cursor, op), DOUBLE)
            return self._emit_per_lane(lambda _: number)
        if op == "row":
            row = self._builder.mul(self._sample_index, INDEX(detail[1]))
            return self._load_vector(self._cursor.noise, self._builder.add(INDEX(detail[0]), row))
        return self._load_vector(getattr(self._cursor, op), INDEX(detail[0] if detail else 0))

    def _emit_batch_sum(self, index: int) -> Value:
        """Emits one loop for all sums over a batch. Values that do not depend on the sample are computed before it."""
        label = self._nodes[index].detail
        members = [i for i, node in enumerate(self._nodes) if node.op == "batch_sum" and node.detail == label]
        terms = [self._nodes[member].args[0] for member in members]
        varying: set[int] = set()
        for i in traverse_postorder(self._nodes, terms, self._is_ready):
            if self._nodes[i].op == "row" or varying.intersection(self._nodes[i].args):
                varying.add(i)
            elif self._nodes[i].op != "common":
                self._get_value(i)
        zeros = [self._emit_constant(0)] * len(terms)
        with emit_loop(self._builder, INDEX(0), INDEX(label[1]), zeros) as (self._sample_index, sums):
            sums[:] = [self._builder.fadd(s, self._emit_float(term)) for s, term in zip(sums, terms, strict=True)]
        self._values.update(zip(members, sums, strict=True))
        return self._values[index]

    def _emit_gather(self, position: Value, first: Any, stride: Any) -> Value:
        builder = self._builder

        def read_lane(lane: Value) -> Value:
            offset = builder.mul(builder.fptosi(builder.extract_element(position, lane), INDEX), INDEX(stride))
            vector = self._emit_address(self._emit_address(self._cursor.common, offset), INDEX(first))
            return builder.load(builder.gep(vector, [lane], source_etype=DOUBLE), typ=DOUBLE)

        return self._emit_per_lane(read_lane)

    def _emit_per_lane(self, emit_lane: Callable[[Value], Value]) -> Value:
        vector = self._emit_constant(0)
        for lane in map(INT32, range(self._layout.width)):
            vector = self._builder.insert_element(vector, emit_lane(lane), lane)
        return vector

    def _emit_constant(self, number: float) -> Value:
        return self._vector([float(number)] * self._layout.width)

    def _emit_address(self, base: Value, offset: Value) -> Value:
        return self._builder.gep(base, [offset], source_etype=self._vector)

    def _load_vector(self, base: Value, offset: Value) -> Value:
        return self._builder.load(self._emit_address(base, offset), align=self._alignment, typ=self._vector)

    def _load_volatile(self, slot: Any) -> Value:
        """Without `volatile`, LLVM loads a matrix once for all its products and then spills it to the stack."""
        load = self._load_vector(self._cursor.common, INDEX(slot))
        load.__class__ = _VolatileLoad
        return load


class _VolatileLoad(ir.LoadInstr):  # type: ignore[misc]
    """A volatile load, which llvmlite does not support."""

    def descr(self, text: list[str]) -> None:
        super().descr(text)
        text[-1] = text[-1].replace("load", "load volatile", 1)
