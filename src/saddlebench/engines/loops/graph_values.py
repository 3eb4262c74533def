"""The value of each node: an expression that its consumer inlines, or an array with the strides of the trace."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from saddlebench.engines.loops.expressions import Array, Expression, Operation, map_loads
from saddlebench.engines.loops.nodes import bind_view, find_root, get_example, get_name
from saddlebench.engines.loops.schedule import Schedule

_INLINED_VIEWS = {"view", "_unsafe_view", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "alias"}
"""These commute with elementwise operators, whatever the strides are."""


class GraphValues:
    def __init__(self) -> None:
        self.schedule = Schedule()
        self.arrays: dict[Node, Any] = {}
        """An array, or a list of them for an operator with several results."""
        self.expressions: dict[Node, Expression] = {}

    def get_array(self, node: Node) -> Any:
        """Returns the node's memory, and schedules its store if it has none."""
        if node in self.arrays:
            return self.arrays[node]
        if node in self.expressions:
            array = Array.allocate_like(get_example(node))
            self.schedule.add_store(array, self.expressions.pop(node))
        elif node.target is operator.getitem:
            array = self.get_array(node.all_input_nodes[0])[node.args[1]]
        else:
            array = self.get_array(node.all_input_nodes[0]).apply_view(bind_view(node))
        self.arrays[node] = array
        return array

    def get_expression(self, node: Node, shape: Sequence[int] | None = None) -> Expression:
        """Returns the node's value, broadcast to `shape`. A broadcast never repeats an operation."""
        root = find_root(node)
        shape = get_example(node).shape if shape is None else shape
        expression = self._inline_node(node) if root in self.expressions else None
        if expression is None or (isinstance(expression, Operation) and math.prod(shape) > get_example(root).numel()):
            expression = self.get_array(node)
        if shape == get_example(node).shape:
            return expression
        return map_loads(lambda load: load.apply_view(lambda tensor: tensor.expand(shape)), expression)

    def _inline_node(self, node: Node) -> Expression | None:
        if node in self.expressions:
            return self.expressions[node]
        if get_name(node) not in _INLINED_VIEWS or (source := self._inline_node(node.all_input_nodes[0])) is None:
            return None
        try:
            return map_loads(lambda load: load.apply_view(bind_view(node)), source)
        except RuntimeError:  # The strides of an operand do not allow this view.
            return None
