"""The sequence of loops and torch calls that computes a graph. Loops over the same indices are merged."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

from saddlebench.engines.loops.expressions import Array, Buffer, Expression, list_loads, map_loads


class Loop(NamedTuple):
    """Assigns each expression to its array, in order. All arrays have the same shape.

    If `is_sum`, there is one array, which receives the sums over its axes of stride 0.
    """

    stores: dict[Array, Expression]
    is_sum: bool = False

    @property
    def reads(self) -> list[Array]:
        loads = (load for expression in self.stores.values() for load in list_loads(expression))
        return [load for load in loads if load not in self.stores or load in list_loads(self.stores[load])]

    @property
    def writes(self) -> list[Array]:
        return list(self.stores)


class TorchCall(NamedTuple):
    """`function` takes the tensors of `reads`, then those of `writes`."""

    function: Callable[..., Any]
    reads: Sequence[Array]
    writes: Sequence[Array]


type Step = Loop | TorchCall


class Schedule:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._open_steps: dict[object, Step] = {}

    def add_store(self, array: Array, expression: Expression) -> None:
        """`array` must be the whole of a new buffer. The store is deferred, so that later ones can share its loop."""
        array, expression = array.squeeze_axes(), map_loads(Array.squeeze_axes, expression)
        key = array.shape, array.strides
        loop = self._open_steps.get(key)
        forwarded = loop.stores if isinstance(loop, Loop) else {}
        self._close_writers(load for load in list_loads(expression) if load not in forwarded)
        cast(Loop, self._open_steps.setdefault(key, Loop({}))).stores[array] = expression

    def add_mergeable_call(self, key: object, call: TorchCall) -> None:
        """Defers `call`. Its function receives the arrays of all independent calls with the same `key`."""
        self._close_writers(call.reads)
        if earlier := self._open_steps.get(key):
            call = call._replace(reads=[*earlier.reads, *call.reads], writes=[*earlier.writes, *call.writes])
        self._open_steps[key] = call

    def add_step(self, step: Step) -> None:
        self._close_writers(step.reads)
        self._steps.append(step)

    def close_steps(self) -> None:
        self._steps += self._open_steps.values()
        self._open_steps.clear()

    def _close_writers(self, arrays: Iterable[Array]) -> None:
        buffers = {array.buffer for array in arrays}
        for key, step in list(self._open_steps.items()):
            if any(array.buffer in buffers for array in step.writes):
                self._steps.append(self._open_steps.pop(key))

    def list_steps(self) -> list[Step]:
        self.close_steps()
        return self._steps


def find_temporaries(steps: Sequence[Step], outputs: Iterable[Array]) -> set[Buffer]:
    """Returns the buffers that only the loop that computes them reads. They need no memory."""
    writer_counts = Counter(array.buffer for step in steps for array in step.writes)
    stored = {array.buffer for step in steps if isinstance(step, Loop) and not step.is_sum for array in step.writes}
    read = {array.buffer for arrays in (outputs, *(step.reads for step in steps)) for array in arrays}
    return {buffer for buffer in stored - read if writer_counts[buffer] == 1}
