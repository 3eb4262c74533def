"""Compiled functions that write numpy's random streams directly into an engine's memory layout.

They advance a generator's SFC64 state inline and implement the ziggurat's fast path, which is three times as fast
as `standard_normal`. The remaining 1% of draws call numpy's C function.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir

from saddlebench.engines.jit.llvm_builder import (
    DOUBLE,
    INDEX,
    POINTER,
    JitLibrary,
    Value,
    define_function,
    emit_call,
    emit_lookup,
    emit_loop,
)
from saddlebench.engines.random_streams import Floats, Mask, RandomStream, StreamKind

_NUMPY_NORMAL_SYMBOL = "random_standard_normal"  # numpy exports this symbol for extensions.


def create_lane_table(generators: Sequence[np.random.Generator], offsets: Sequence[int]) -> Any:
    """Returns one row per generator: its state's address, its bitgen_t's address, and its lane's output offset."""
    interfaces = [generator.bit_generator.ctypes for generator in generators]
    rows = [(c.state_address, c.bit_generator.value, offset) for c, offset in zip(interfaces, offsets, strict=True)]
    return np.array(rows, dtype=np.int64)


@cache
def get_fill_function(normal: bool) -> Callable[..., None]:
    """Returns the compiled function that draws normal or uniform numbers.

    Its signature is `fill(table, positions, out, lane_count, interval_count, interval_size, position_count,
    step_position_count, positions_per_step, steps_done)`. For each lane and sync interval, it draws one number for
    each position. An interval's first element is the lane's step quota, and the positions of later steps are skipped.
    If `step_position_count` is 0, the quota is ignored.
    """
    return _compile_library()["normal" if normal else "uniform"]


class BatchedRandomStream(RandomStream):
    """A `RandomStream` whose lanes are always active, so that one native call fills all of them."""

    def __init__(self, kind: StreamKind, seeds: Sequence[int], workers: Sequence[int]) -> None:
        super().__init__(kind, seeds, workers)
        self._fill = get_fill_function(kind.normal)
        self._table = create_lane_table(self.generators, [0] * len(self.generators))

    def draw_numbers(self, count: int, active: Mask | None = None) -> Floats:
        lane_count, positions = len(self._table), np.arange(count)
        self._table[:, 2] = np.arange(lane_count) * count
        out = np.empty((*self._lane_shape, count))
        self._fill(self._table.ctypes.data, positions.ctypes.data, out.ctypes.data, lane_count, 1, 0, count, 0, 0, 0)
        return out


@cache
def _compile_library() -> JitLibrary:
    numpy_normal = getattr(ctypes.CDLL(np.random._generator.__file__), _NUMPY_NORMAL_SYMBOL)
    binding.add_symbol(_NUMPY_NORMAL_SYMBOL, ctypes.cast(numpy_normal, ctypes.c_void_p).value)
    module = ir.Module()
    _emit_fill(module, "normal", _emit_normal)
    _emit_fill(module, "uniform", _emit_uniform)
    return JitLibrary(module)


def _emit_fill(module: Any, name: str, emit_draw: Callable[..., Value]) -> None:
    builder, (table, positions, out, *sizes) = define_function(module, name, [*[POINTER] * 3, *[INDEX] * 7])
    lane_count, interval_count, interval_size, position_count, step_position_count = sizes[:5]
    max_count, positions_per_step, steps_done = (builder.sitofp(size, DOUBLE) for size in sizes[4:])
    with emit_loop(builder, INDEX(0), lane_count) as (lane, _):
        row = builder.gep(table, [builder.mul(lane, INDEX(3))], source_etype=INDEX)
        state_address, bitgen, offset = _load_words(builder, row, 3)
        state = builder.inttoptr(state_address, POINTER)
        with emit_loop(builder, INDEX(0), interval_count, _load_words(builder, state, 4)) as (interval, outer_words):
            numbers = builder.gep(out, [builder.add(offset, builder.mul(interval, interval_size))], source_etype=DOUBLE)
            count = builder.fmul(builder.fsub(builder.load(numbers, typ=DOUBLE), steps_done), positions_per_step)
            count = builder.select(builder.fcmp_ordered("<", count, max_count), count, max_count)
            count = builder.select(builder.fcmp_ordered(">", count, DOUBLE(0)), count, DOUBLE(0))
            for start, stop in ((INDEX(0), builder.fptosi(count, INDEX)), (step_position_count, position_count)):
                with emit_loop(builder, start, stop, outer_words) as (i, words):
                    position = builder.load(builder.gep(positions, [i], source_etype=INDEX), typ=INDEX)
                    number = emit_draw(builder, words, state, bitgen)
                    builder.store(number, builder.gep(numbers, [position], source_etype=DOUBLE))
                outer_words[:] = words
        _store_words(builder, state, outer_words)
    builder.ret_void()


def _emit_next_bits(builder: Any, words: list[Value]) -> Value:
    """Emits one step of SFC64, which updates `words` in place."""
    a, b, c, counter = words
    bits = builder.add(builder.add(a, b), counter)
    rotated = builder.or_(builder.shl(c, INDEX(24)), builder.lshr(c, INDEX(40)))
    words[:2] = builder.xor(b, builder.lshr(b, INDEX(11))), builder.add(c, builder.shl(c, INDEX(3)))
    words[2:] = builder.add(rotated, bits), builder.add(counter, INDEX(1))
    return bits


def _emit_uniform(builder: Any, words: list[Value], state: Value, bitgen: Value) -> Value:
    mantissa = builder.lshr(_emit_next_bits(builder, words), INDEX(11))
    return builder.fmul(builder.sitofp(mantissa, DOUBLE), DOUBLE(2.0**-53))


def _emit_normal(builder: Any, words: list[Value], state: Value, bitgen: Value) -> Value:
    initial_words = list(words)
    bits = _emit_next_bits(builder, words)
    layer_and_sign = builder.and_(bits, INDEX(511))
    magnitude = builder.and_(builder.lshr(bits, INDEX(9)), INDEX(2**52 - 1))
    widths, limits = _get_ziggurat_tables()
    width = emit_lookup(builder, "widths", DOUBLE, widths.tolist(), layer_and_sign)
    limit = emit_lookup(builder, "limits", INDEX, limits.astype(np.int64).tolist(), layer_and_sign)
    fast_path = (builder.block, [builder.fmul(builder.sitofp(magnitude, DOUBLE), width), *words])
    with builder.if_then(builder.icmp_signed(">=", magnitude, limit), likely=False):
        _store_words(builder, state, initial_words)
        number = emit_call(builder, _NUMPY_NORMAL_SYMBOL, DOUBLE, [bitgen])
        slow_path = (builder.block, [number, *_load_words(builder, state, 4)])
    number, *words[:] = merged = [builder.phi(value.type) for value in fast_path[1]]
    for block, values in (fast_path, slow_path):
        for phi, value in zip(merged, values, strict=True):
            phi.add_incoming(value, block)
    return number


@cache
def _get_ziggurat_tables() -> tuple[Floats, Floats]:
    """Returns each layer's signed scale, measured from numpy, and a magnitude below which numpy always accepts."""
    generator = np.random.Generator(np.random.SFC64(0))
    state, widths = generator.bit_generator.state, np.empty(512)
    for layer_and_sign in range(512):
        state["state"]["state"][:] = (1 << 9 | layer_and_sign, 0, 0, 0)  # The next output has magnitude 1.
        generator.bit_generator.state = state
        widths[layer_and_sign] = generator.standard_normal()
    limits = np.roll(widths[:256], 1) / widths[:256] * 2.0**52 * (1 - 1e-9)
    limits[1] = 0  # No part of the top layer lies entirely under the density.
    return widths, np.tile(limits, 2)


def _load_words(builder: Any, address: Value, count: int) -> list[Value]:
    return [builder.load(builder.gep(address, [INDEX(i)], source_etype=INDEX), typ=INDEX) for i in range(count)]


def _store_words(builder: Any, address: Value, words: Sequence[Value]) -> None:
    for i, word in enumerate(words):
        builder.store(word, builder.gep(address, [INDEX(i)], source_etype=INDEX))
