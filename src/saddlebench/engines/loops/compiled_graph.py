"""Runs a lowered graph in preallocated memory."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule

from saddlebench.engines.loops.codegen import compile_loops, list_arrays
from saddlebench.engines.loops.expressions import Array, Buffer
from saddlebench.engines.loops.lowering import lower_graph
from saddlebench.engines.loops.schedule import Loop, Step, TorchCall, find_temporaries


class CompiledGraph:
    """A function that equals `traced.forward` up to rounding. Each thread that calls it has its own workspace.

    Raises:
        UnsupportedGraphError: From the constructor, if torch must replay the graph.
    """

    def __init__(self, traced: GraphModule) -> None:
        self.graph = graph = lower_graph(traced)
        self.temporaries = find_temporaries(graph.steps, graph.outputs)
        self.steps = [step for step in graph.steps if isinstance(step, TorchCall) or self._has_effect(step)]
        self.kernels = compile_loops([step for step in self.steps if isinstance(step, Loop)], self.temporaries)
        self._thread_state = threading.local()

    def _has_effect(self, loop: Loop) -> bool:
        return any(array.buffer not in self.temporaries for array in loop.stores)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if not hasattr(self._thread_state, "workspace"):
            self._thread_state.workspace = _Workspace(self)
        outputs: list[Tensor] = self._thread_state.workspace.run_steps(inputs)
        return outputs


def _allocate_buffer(buffer: Buffer) -> Tensor:
    return torch.empty(buffer.element_count, dtype=buffer.dtype, device="cpu")


def _allocate_intermediates(steps: Sequence[Step], excluded: set[Buffer]) -> dict[Buffer, Tensor]:
    """A buffer reuses the memory of the latest dead buffer of its size, which is the most likely to be in the cache."""
    used = [dict.fromkeys(a.buffer for a in (*step.reads, *step.writes) if a.buffer not in excluded) for step in steps]
    last_uses = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    tensors: dict[Buffer, Tensor] = {}
    free_tensors: defaultdict[object, list[Tensor]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in tensors:
                free = free_tensors[buffer.dtype, buffer.element_count]
                tensors[buffer] = free.pop() if free else _allocate_buffer(buffer)
        for buffer in buffers:
            if last_uses[buffer] == index:
                free_tensors[buffer.dtype, buffer.element_count].append(tensors[buffer])
    return tensors


class _Workspace:
    """Inputs and outputs have new addresses in each call. All other buffers are fixed."""

    def __init__(self, compiled: CompiledGraph) -> None:
        self._graph = graph = compiled.graph
        input_buffers = [array.buffer for array in graph.inputs]
        external_buffers = {*input_buffers, *graph.constants}
        self._output_buffers = list(dict.fromkeys(a.buffer for a in graph.outputs if a.buffer not in external_buffers))
        self._variable_buffers = input_buffers + self._output_buffers
        excluded = {*external_buffers, *self._output_buffers, *compiled.temporaries}
        self._tensors = graph.constants | _allocate_intermediates(compiled.steps, excluded)

        loop_arrays = [list_arrays(step, compiled.temporaries) for step in compiled.steps if isinstance(step, Loop)]
        arrays = [array for each in loop_arrays for array in each]
        base_indices = {buffer: index for index, buffer in enumerate(self._variable_buffers, start=1)}
        self._base_indices = np.array([base_indices.get(array.buffer, 0) for array in arrays], np.intp)
        self._offsets = np.array(list(map(self._get_fixed_address, arrays)), np.int64)
        self._address_table = np.zeros_like(self._offsets)
        table_addresses = self._address_table.ctypes.data + 8 * np.cumsum([0, *map(len, loop_arrays)])
        kernel_calls = map(partial, compiled.kernels, table_addresses[:-1].tolist(), strict=True)
        self._calls = [next(kernel_calls) if isinstance(s, Loop) else self._bind_call(s) for s in compiled.steps]

    def _get_fixed_address(self, array: Array) -> int:
        """For an input or an output, returns the offset in bytes from its buffer."""
        base_address = self._tensors[array.buffer].data_ptr() if array.buffer in self._tensors else 0
        return base_address + array.offset * array.dtype.itemsize

    def _bind_call(self, call: TorchCall) -> Callable[[], object]:
        tensors, arrays = self._tensors, [*call.reads, *call.writes]
        fixed = [array.bind_tensor(tensors[array.buffer]) if array.buffer in tensors else None for array in arrays]
        if all(tensor is not None for tensor in fixed):
            return partial(call.function, *fixed)
        pairs = list(zip(arrays, fixed, strict=True))
        return lambda: call.function(*[a.bind_tensor(tensors[a.buffer]) if t is None else t for a, t in pairs])

    def run_steps(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        bases = [*map(_match_layout, inputs, self._graph.inputs, strict=True)]
        bases += map(_allocate_buffer, self._output_buffers)
        self._tensors.update(zip(self._variable_buffers, bases, strict=True))
        base_addresses = np.array([0, *map(Tensor.data_ptr, bases)])
        np.add(base_addresses[self._base_indices], self._offsets, out=self._address_table)
        for call in self._calls:
            call()
        return [array.bind_tensor(self._tensors[array.buffer]) for array in self._graph.outputs]


def _match_layout(tensor: Tensor, array: Array) -> Tensor:
    if tensor.shape != array.shape or tensor.dtype != array.dtype:
        raise ValueError(f"expected a {array.dtype} input of shape {array.shape}, not {tensor.dtype} {tensor.shape}")
    if tensor.stride() == array.strides:
        return tensor
    return array.bind_tensor(_allocate_buffer(array.buffer)).copy_(tensor)
