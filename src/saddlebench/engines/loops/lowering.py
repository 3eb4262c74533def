"""Translates an FX graph into loops and torch calls.

An elementwise node is inlined into its consumer. It is stored if it has several, or if that one needs it in memory.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from saddlebench.engines.loops.elementwise import CONDITION_INDICES, FLOAT_RULES
from saddlebench.engines.loops.expressions import (
    COMPARISONS,
    Array,
    Buffer,
    Expression,
    Operation,
    cast_expression,
    list_loads,
    list_terms,
)
from saddlebench.engines.loops.graph_values import GraphValues
from saddlebench.engines.loops.nodes import (
    check_support,
    find_root,
    get_example,
    get_name,
    is_mutation,
    is_view,
    list_consumers,
    make_view_functional,
)
from saddlebench.engines.loops.operators import FLOAT_OPERATOR_RULES, OPERATOR_RULES
from saddlebench.engines.loops.schedule import Loop, Step, TorchCall

_FLOATS = (torch.float32, torch.float64)
_LOADABLE_DTYPES = (*_FLOATS, torch.bool, torch.int64, torch.uint8)
_MAX_INLINED_TERMS = 64


class LoweredGraph(NamedTuple):
    steps: list[Step]
    inputs: list[Array]
    outputs: list[Array]
    constants: dict[Buffer, Tensor]


def lower_graph(traced: GraphModule) -> LoweredGraph:
    """Raises `UnsupportedGraphError` if the graph mutates an argument or a tensor's shape, or reinterprets memory."""
    for node in traced.graph.nodes:
        make_view_functional(node)
    return _GraphLowering(traced).lower_nodes()


class _GraphLowering(GraphValues):
    def __init__(self, traced: GraphModule) -> None:
        super().__init__()
        self._traced = traced
        self._constants: dict[Buffer, Tensor] = {}
        self._mutated_roots = {find_root(node) for node in traced.graph.nodes if is_mutation(node)}

    def lower_nodes(self) -> LoweredGraph:
        graph = self._traced.graph
        for node in graph.nodes:
            check_support(node)
            if node.op == "placeholder":
                self.arrays[node] = Array.allocate_like(get_example(node))
            elif node.op == "get_attr":
                self._add_constant(node, getattr(self._traced, node.target))
            elif get_name(node) in ("arange", "scalar_tensor") and node not in self._mutated_roots:
                self._add_constant(node, node.target(*node.args, **node.kwargs))
            elif is_mutation(node):
                self._lower_mutation(node)
            elif node.op == "call_function" and not is_view(node):
                self._lower_operator(node)
        inputs = [self.arrays[node] for node in graph.find_nodes(op="placeholder")]
        (output_nodes,) = cast(Any, graph.output_node().args)
        outputs = list(map(self.get_array, output_nodes))
        return LoweredGraph(self.schedule.list_steps(), inputs, outputs, self._constants)

    def _add_constant(self, node: Node, tensor: Tensor) -> None:
        self.arrays[node] = Array.allocate_like(tensor)
        self._constants[self.arrays[node].buffer] = tensor.detach()

    def _lower_operator(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.get_array(node)
            return
        expression = self._apply_rule(node) if _has_loadable_tensors(node) else None
        if expression is None:
            self._call_torch(node)
        elif node not in self.arrays:
            self.expressions[node] = expression
            is_shared = isinstance(expression, Operation) and len(list_consumers(node)) > 1
            accesses_mutated_buffer = any(
                find_root(each) in self._mutated_roots for each in (node, *node.all_input_nodes)
            )
            if is_shared or accesses_mutated_buffer or len(list_terms(expression)) > _MAX_INLINED_TERMS:
                self.get_array(node)

    def _apply_rule(self, node: Node) -> Expression | None:
        name, result = get_name(node), Array.allocate_like(get_example(node))
        if name in FLOAT_RULES:
            return self._lower_elementwise(node, name)
        rule = (FLOAT_OPERATOR_RULES.get(name) if result.dtype in _FLOATS else None) or OPERATOR_RULES.get(name)
        expression = rule(self, result, *node.args, **node.kwargs) if rule else None
        if expression is result:
            self.arrays[node] = result
        return expression

    def _lower_elementwise(self, node: Node, name: str) -> Expression | None:
        example = get_example(node)
        dtype = torch.result_type(*cast(Any, map_arg(node.args, get_example))) if name in COMPARISONS else example.dtype
        if dtype not in _FLOATS:
            return None

        def get_operand(operand: Node) -> Any:
            return cast_expression(self.get_expression(operand, example.shape), dtype)

        arguments: list[Any] = [
            self.get_expression(argument, example.shape)  # type: ignore[arg-type]
            if index == CONDITION_INDICES.get(name)
            else map_arg(argument, get_operand)
            for index, argument in enumerate(node.args)
        ]
        return FLOAT_RULES[name](*arguments, **map_arg(node.kwargs, get_operand))

    def _lower_mutation(self, node: Node) -> None:
        target, name = self.get_array(node.all_input_nodes[0]), get_name(node).removesuffix("_")
        has_rule = name in FLOAT_RULES and name not in COMPARISONS and _has_loadable_tensors(node)
        has_one_dtype = all(get_example(each).dtype in (target.dtype, torch.bool) for each in node.all_input_nodes)
        expression = self._lower_elementwise(node, name) if has_rule and has_one_dtype else None
        self.schedule.close_steps()  # They may read the old values.
        if expression and all(load == target for load in list_loads(expression) if load.buffer is target.buffer):
            self.schedule.add_step(Loop({target: expression}))
        else:
            self._call_torch(node)
        self.arrays[node] = target

    def _call_torch(self, node: Node) -> None:
        sources = node.all_input_nodes
        reads, example = list(map(self.get_array, sources)), get_example(node)
        examples = [] if is_mutation(node) else [example] if isinstance(example, Tensor) else example
        results = [each if each is None else Array.allocate_like(each) for each in examples]
        writes = [result for result in results if result is not None]
        self.schedule.add_step(TorchCall(_bind_operator(node, sources, results), reads, writes))
        self.arrays[node] = results[0] if results and isinstance(example, Tensor) else results


def _has_loadable_tensors(node: Node) -> bool:
    examples = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return all(isinstance(x, Tensor) and x.dtype in _LOADABLE_DTYPES and x.numel() for x in examples)


def _bind_operator(node: Node, sources: Sequence[Node], results: Sequence[Array | None]) -> Callable[..., None]:
    """Returns a function that calls the node's operator on the first tensors, and copies the results to the others."""
    target: Any = node.target
    result_indices = [index for index, result in enumerate(results) if result is not None]

    def call_operator(*tensors: Tensor) -> None:
        values = dict(zip(sources, tensors, strict=False))
        returned = target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))
        for index, tensor in zip(result_indices, tensors[len(sources) :], strict=True):
            tensor.copy_(returned if isinstance(returned, Tensor) else returned[index])

    return call_operator
