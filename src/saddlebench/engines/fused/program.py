"""A job as graphs of scalars, and the memory locations that they read and write.

Nodes without operands are the inputs:

    common (slot)            the data that all workers of a seed share, and then `KernelProgram.constants`
    private (slot)           a worker's local data, the float options, its carry, hoisted values and messages
    noise (position)         the phase's random numbers
    row (position, stride)   the same, for the current sample of a loop over a batch
    step, interval, quota    see `StepCounters`

`total` is its operand summed over workers, `mix` its weighted sum over gossip neighbors, and `batch_sum` its sum over a
loop. `product` is a matrix of common slots (first, row stride, column stride, rows) times its operands, and `entry` one
row of it or of an `aggregate`, which applies an attack and an aggregator to the workers' operands.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from saddlebench.contract.algorithm import Algorithm
from saddlebench.contract.pytrees import Tree, select_row, tree_leaves, tree_map
from saddlebench.contract.task import Sample, Task
from saddlebench.engines.fused.aggregation_codegen import MAX_MESSAGE_ENTRIES, AggregationSpec
from saddlebench.engines.fused.discontinuities import select_uncontracted_nodes
from saddlebench.engines.fused.guards import INTEGER_LIMIT, build_fault_code, guard_integer, select_live_guards
from saddlebench.engines.fused.scalar_graph import Node, Scalar, ScalarGraph, traverse_postorder
from saddlebench.engines.fused.symbolic_tensor import MAX_INPUTS, create_symbolic_tensor, get_scalars, list_node_ids
from saddlebench.engines.job import Job, Phase, use_task_precision
from saddlebench.engines.mixing import MixingTable, build_mixing_table
from saddlebench.engines.phase_costs import PhaseCosts
from saddlebench.engines.random_streams import StreamKind
from saddlebench.engines.tracing import (
    EagerRequiredError,
    PhaseTracer,
    PreallocatedChannel,
    UnsupportedJobError,
    wrap_tracing_errors,
)
from saddlebench.engines.worker_channel import DrawFunction
from saddlebench.engines.worker_game import SharedProblemData, StepCounters, WorkerGame
from saddlebench.schema.cell_spec import Aggregation

_MAX_MIXING_ENTRIES = 2**16


class PhaseGraph(NamedTuple):
    collectives: tuple[tuple[int, ...], ...]
    """The `total`, `mix` or `aggregate` nodes of each collective, in order."""
    stores: tuple[tuple[int, int], ...]
    """Each private slot that the phase writes, with the node whose value is stored."""


@dataclass(frozen=True)
class KernelProgram:
    """Equal programs share a kernel."""

    nodes: tuple[Node, ...]
    init: PhaseGraph
    step: PhaseGraph
    sync: PhaseGraph
    hoisted: tuple[tuple[int, int], ...]
    """Slots and nodes of values that no step changes. `init` stores them, and the other phases load them."""
    options: tuple[str, ...]
    """The float options that are inputs, so that one kernel serves every value of them."""
    carry_slots: range
    """The first holds the worker's fault code: see `guards`."""
    worker_slot_count: int
    uncontracted: frozenset[int] = frozenset()
    """The nodes that must not become part of a fused multiply-add."""
    start: PhaseGraph | None = None
    state_slots: tuple[tuple[int, ...], ...] = ((), ())
    """Under a cohort, the state's slots that the workers share, and those that a client keeps."""

    message_slots: tuple[tuple[int, int], ...] = ()
    """Each `mix` node, with the slot in which a worker stores its operand for its neighbors."""
    mixing_rows: tuple[tuple[tuple[int, float], ...], ...] = ()
    """For each worker, its neighbors and their weights."""
    constants: tuple[float, ...] = field(default=(), compare=False)
    """They are inputs, so that jobs that differ only in these numbers share a kernel."""

    @property
    def operation_count(self) -> int:
        return sum(bool(node.args) for node in self.nodes)

    @property
    def reads_messages(self) -> bool:
        """Whether a collective needs individual workers' messages, and not only their sum."""
        return bool(self.mixing_rows) or any(node.op == "aggregate" for node in self.nodes)

    @property
    def looped_operation_count(self) -> int:
        return sum(len(node.args) * node.detail[3] for node in self.nodes if node.op == "product")


class _SymbolicChannel(PreallocatedChannel):
    def __init__(self, graph: ScalarGraph, noise: dict[StreamKind, Tensor], labels: count[int], workers: int) -> None:
        super().__init__(noise)
        self._graph, self._labels, self._worker_count = graph, labels, workers
        self.collectives: list[tuple[int, ...]] = []

    def sum_over_workers(self, tensors: list[Tensor]) -> list[Tensor]:
        for tensor in tensors:
            if tensor.dtype == torch.int64:
                for term in get_scalars(self._graph, tensor).flat:
                    guard_integer(term, INTEGER_LIMIT / self._worker_count)
        return self._add_collective("total", [x + 0 if x.dtype == torch.bool else x for x in tensors])

    def gather_over_workers(self, tensors: list[Tensor], *, neighbors_only: bool = False) -> list[Tensor]:
        raise UnsupportedJobError("it reads individual workers' messages")

    def mix_over_neighbors(self, tensors: list[Tensor], table: MixingTable) -> list[Tensor]:
        if table.neighbors.size > _MAX_MIXING_ENTRIES or any(tensor.dtype != torch.float64 for tensor in tensors):
            raise UnsupportedJobError(f"its gossip has over {_MAX_MIXING_ENTRIES:,} weights, or is not in float64")
        return self._add_collective("mix", tensors)

    def aggregate_over_workers(self, message: Tensor, rule: Aggregation, draw: DrawFunction) -> Tensor:
        graph, workers = self._graph, self._worker_count
        if message.dtype != torch.float64 or not 0 < workers * len(message) <= MAX_MESSAGE_ENTRIES:
            raise UnsupportedJobError(f"it aggregates over {MAX_MESSAGE_ENTRIES:,} numbers, or not in float64")
        if rule.bucket_size > 1 and workers**2 > 2 * MAX_MESSAGE_ENTRIES:
            raise UnsupportedJobError(f"it assigns {workers:,} workers to buckets")

        def draw_position(kind: StreamKind, count: int) -> int:
            return int(get_scalars(graph, draw(kind, (count,)))[0].node.detail[0]) if count else 0

        attack_position = draw_position(
            StreamKind.ATTACK_NORMAL, (rule.attack == "gaussian") * rule.byzantine * len(message)
        )
        bucket_position = draw_position(StreamKind.BUCKET_UNIFORM, (rule.bucket_size > 1) * workers)
        spec = AggregationSpec(next(self._labels), rule, workers, attack_position, bucket_position)
        aggregate = graph.add_node("aggregate", *get_scalars(graph, message), detail=spec)
        self.collectives.append((aggregate.id,))
        entries = [graph.add_node("entry", aggregate, detail=(index,)) for index in range(len(message))]
        graph.approximate.update(entry.id for entry in entries)
        return create_symbolic_tensor(graph, entries, message)

    def _add_collective(self, op: str, tensors: list[Tensor]) -> list[Tensor]:
        label = (next(self._labels),)
        results = [self._map_scalars(op, label, tensor) for tensor in tensors]
        self.collectives.append(tuple(dict.fromkeys(list_node_ids(self._graph, results))))
        return results

    def get_worker_index(self) -> Tensor:
        raise UnsupportedJobError("it reads the worker's index")

    def call_oracle(self, task: Task, z: Tensor, data: Tree, local: Tree, sample: Sample) -> Tensor:
        self._graph.oracle_inputs = set(list_node_ids(self._graph, z))
        gradient = super().call_oracle(task, z, data, local, sample)
        self._graph.oracle_inputs = set()
        return gradient

    def average_over_batch(self, oracle: Callable[[Sample], Tensor], batch: Sample) -> Tensor:
        """Emits a loop if `batch` is unmodified noise of this phase. Otherwise the mean is unrolled."""
        size = len(batch.normal)
        loop = (next(self._labels), size)
        rows = [self._get_current_row(field, loop) for field in batch]
        if rows[0] is None or rows[1] is None:
            return super().average_over_batch(oracle, batch)
        graph, first_guard = self._graph, len(self._graph.guards)
        total = self._map_scalars("batch_sum", loop, oracle(Sample(rows[0], rows[1])))
        graph.approximate.update(list_node_ids(graph, total))
        # A condition on a sample can be evaluated only inside the loop.
        live = select_live_guards(graph, list_node_ids(graph, total), first_guard)
        graph.guards[first_guard:] = [
            guard._replace(condition=graph.add_node("batch_sum", guard.condition, detail=loop)) for guard in live
        ]
        return total / size

    def _get_current_row(self, field: Tensor, loop: tuple[int, int]) -> Tensor | None:
        nodes = [scalar.node for scalar in get_scalars(self._graph, field).flat]
        if any(node.op != "noise" for node in nodes):
            return None
        positions, width = np.array([node.detail[0] for node in nodes]), field.shape[1]
        if (np.diff(positions) != 1).any():
            return None
        row = [self._graph.add_node("row", detail=(int(position), width, loop)) for position in positions[:width]]
        return create_symbolic_tensor(self._graph, row, torch.empty(width))

    def _map_scalars(self, op: str, detail: tuple[int, ...], tensor: Tensor) -> Tensor:
        scalars = get_scalars(self._graph, tensor).flat
        return create_symbolic_tensor(
            self._graph, [self._graph.add_node(op, x, detail=detail) for x in scalars], tensor
        )


def trace_program(job: Job, phase_costs: PhaseCosts, options: tuple[str, ...]) -> KernelProgram:
    """Traces the phases of `job`, with the float `options` as kernel inputs.

    Raises:
        UnsupportedJobError: The job cannot be compiled to a kernel.
    """
    if job.task.dtype != torch.float64:
        raise UnsupportedJobError(f"it computes in {job.task.dtype}")
    if job.algorithm.random_rounds and phase_costs.sync.drawn:
        raise UnsupportedJobError("it draws random numbers in sync, and its rounds end at random")
    if job.has_sampling_weights:
        raise UnsupportedJobError("it chooses its sampling probabilities")
    problem = job.example_problem
    common, local = SharedProblemData.from_problem(problem), select_row(job.select_worker_rows(problem), 0)
    noise_size = sum(usage.drawn.total() for usage in phase_costs)
    if noise_size + sum(leaf.numel() for leaf in tree_leaves((common, local))) > MAX_INPUTS:
        raise UnsupportedJobError(f"a step reads over {MAX_INPUTS:,} numbers")

    graph, tracer, labels, private_slots = ScalarGraph(), PhaseTracer(job, phase_costs), count(), count()
    with use_task_precision(job.task):
        zero = torch.zeros(())
        common = _create_inputs(graph, "common", common_slots := count(), common)
        local, option_inputs = _create_inputs(graph, "private", private_slots, (local, dict.fromkeys(options, zero)))
        symbolic_job = replace(job, algorithm=_replace_options(job.algorithm, option_inputs))
        option_ids = list_node_ids(graph, option_inputs)
        quota = graph.add_node("quota") if job.has_variable_quotas else job.steps_per_round
        counter_values = graph.add_node("step"), graph.add_node("interval"), quota
        counters = StepCounters(*(create_symbolic_tensor(graph, [value], zero) for value in counter_values))
        fault_slot = next(private_slots)
        first_carry_slot = fault_slot + 1
        carry: list[Tensor] = []
        phases: dict[Phase, PhaseGraph] = {}
        for phase in job.phases:
            noise = {kind: torch.empty(size) for kind, size in phase_costs.get_usage(phase).drawn.items()}
            channel = _SymbolicChannel(graph, _create_inputs(graph, "noise", count(), noise), labels, job.workers)
            game = WorkerGame(symbolic_job, common, local, counters, channel)
            with wrap_tracing_errors(phase):
                leaves = tracer.run_phase(phase, game, carry)
            if graph.has_unsupported_operation:
                raise EagerRequiredError(f"{phase} catches the error from an operation that cannot be traced")
            if list_node_ids(graph, option_inputs) != option_ids:
                raise UnsupportedJobError("it applies an in-place operator to a float option")
            outputs = list_node_ids(graph, leaves)
            previous_total = tracer.get_carry(carry).accumulator.total if carry else zero
            mask = game._get_participation_mask(phase)
            fault_code = _trace_fault_code(graph, outputs, fault_slot, mask, previous_total)
            stores = (*enumerate(outputs, first_carry_slot), (fault_slot, fault_code.id))
            phases[phase] = PhaseGraph(tuple(channel.collectives), stores)
            carry = _create_inputs(graph, "private", count(first_carry_slot), leaves)

    nodes, constants = _replace_constants(graph.nodes, common_slots)
    carry_slots = range(fault_slot, first_carry_slot + len(outputs))
    # Client sampling replaces the local data, which precedes the options, in every round.
    constant_slots = range(fault_slot - len(options) if job.population else 0, fault_slot)
    invariants = _find_invariants(nodes, [phases[phase] for phase in job.phases[1:]], constant_slots)
    hoisted = tuple(enumerate(invariants, carry_slots.stop))
    messages = [index for index, node in enumerate(nodes) if node.op == "mix"]
    slot_count = carry_slots.stop + len(hoisted) + len(messages)
    uncontracted = select_uncontracted_nodes(graph, [index for phase in phases.values() for _, index in phase.stores])
    offsets = list(accumulate((leaf.numel() for leaf in carry), initial=first_carry_slot))
    state_slots = tuple(
        tuple(slot for index in tracer.state_leaves[of_client] for slot in range(offsets[index], offsets[index + 1]))
        for of_client in (False, True)
    )
    return KernelProgram(
        *(nodes, phases["init"], phases["step"], phases["sync"], hoisted, options, carry_slots, slot_count),
        uncontracted=uncontracted,
        start=phases.get("start"),
        state_slots=state_slots,
        message_slots=tuple(zip(messages, count(slot_count - len(messages)))),
        mixing_rows=_list_mixing_rows(job),
        constants=constants,
    )


def _replace_constants(nodes: list[Node], slots: count[int]) -> tuple[tuple[Node, ...], tuple[float, ...]]:
    """Moves constants to common slots. Those that LLVM can simplify, such as 0 and powers of two, stay."""
    replaced, constants = [], []
    for node in nodes:
        number = float.fromhex(node.detail[0]) if node.op == "constant" else 0.0
        if number and math.isfinite(number) and abs(math.frexp(number)[0]) != 0.5:
            constants.append(number)
            node = Node("common", detail=(next(slots),))
        replaced.append(node)
    return tuple(replaced), tuple(constants)


def _list_mixing_rows(job: Job) -> tuple[tuple[tuple[int, float], ...], ...]:
    if job.topology is None:
        return ()
    neighbors, weights, _ = build_mixing_table(job.topology, job.workers)
    return tuple(tuple(zip(*row, strict=True)) for row in zip(neighbors.tolist(), weights.tolist(), strict=True))


def _create_inputs(graph: ScalarGraph, op: str, slots: count[int], tree: Tree) -> Tree:
    """Replaces each tensor in `tree` with a symbolic tensor of `op` nodes, which read the next `slots`."""

    def create_input(example: Tensor) -> Tensor:
        nodes = [graph.add_node(op, detail=(next(slots),)) for _ in range(example.numel())]
        return create_symbolic_tensor(graph, nodes, example)

    return tree_map(create_input, tree)


def _trace_fault_code(
    graph: ScalarGraph, outputs: list[int], slot: int, active: Tensor | None, previous_total: Tensor
) -> Scalar:
    """Consumes the phase's guards. A non-finite `previous_total` means that the seed has diverged."""
    guards = select_live_guards(graph, outputs)
    graph.guards.clear()
    previous = graph.add_node("private", detail=(slot,))
    if not guards:
        return previous
    finite = get_scalars(graph, previous_total).flat[0].apply_op("fabs") < math.inf
    return build_fault_code(guards, previous, None if active is None else get_scalars(graph, active).item(), finite)


def _replace_options(algorithm: Algorithm, options: dict[str, Tensor]) -> Algorithm:
    """An attribute that was derived from an option would keep the old value, so such an algorithm is rejected."""
    derived = vars(algorithm).keys() - algorithm.__dataclass_fields__.keys()
    if options and (derived or hasattr(algorithm, "__post_init__")):
        raise UnsupportedJobError("it derives attributes from its options")
    symbolic = copy.copy(algorithm)
    vars(symbolic).update(options)
    return symbolic


def _find_invariants(nodes: tuple[Node, ...], phases: list[PhaseGraph], constant_slots: range) -> list[int]:
    """Returns the operations that depend only on the problem and the options, and that a varying node reads."""
    is_invariant: list[bool] = []
    for node in nodes:
        if node.args:
            is_invariant.append(
                node.op not in ("total", "mix", "aggregate", "batch_sum")
                and all(is_invariant[arg] for arg in node.args)
            )
        else:
            is_read_only = node.op == "private" and node.detail[0] in constant_slots
            is_invariant.append(is_read_only or node.op in ("constant", "common"))
    roots = [index for phase in phases for _, index in phase.stores]
    return [i for i in traverse_postorder(nodes, roots, is_invariant.__getitem__) if is_invariant[i] and nodes[i].args]
