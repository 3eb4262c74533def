"""Properties of the nodes of an FX graph of ATen operators."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from saddlebench.contract.pytrees import tree_leaves

_UNDECLARED_VIEWS = {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_neg_view"}
"""They share memory without saying so in their schema, or change more than the strides."""


class UnsupportedGraphError(Exception):
    """The graph must be replayed by torch."""


def get_name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def get_example(node: Node) -> Any:
    return node.meta["val"]


def is_mutation(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or get_name(node) == "_unsafe_view"


def find_root(node: Node) -> Node:
    """Returns the node that owns the memory of `node`."""
    while is_view(node) or is_mutation(node):
        node = node.all_input_nodes[0]
    return node


def list_consumers(node: Node) -> set[Node]:
    return {consumer for user in node.users for consumer in (list_consumers(user) if is_view(user) else [user])}


def make_view_functional(node: Node) -> None:
    """Replaces an operator such as `squeeze_`, which `matmul` calls, if nothing else reads its argument."""
    target: Any = node.target
    if get_name(node) in ("squeeze_", "unsqueeze_"):
        source = node.all_input_nodes[0]
        if source.op == "call_function" and len(source.users) == 1 and not is_mutation(source):
            node.target = getattr(getattr(torch.ops.aten, get_name(node)[:-1]), target._overloadname)


def check_support(node: Node) -> None:
    name, tags = get_name(node), getattr(node.target, "tags", ())
    if name.startswith("as_strided") or torch.Tag.inplace_view in tags or node.target is torch.ops.aten.view.dtype:
        raise UnsupportedGraphError(f"{node.target} depends on the memory layout")
    results = tree_leaves(node.meta.get("val", 0))
    if node.op == "call_function" and not all(isinstance(x, Tensor | None) for x in results):
        raise UnsupportedGraphError(f"{node.target} does not return tensors")
    if name in _UNDECLARED_VIEWS or (torch.Tag.dynamic_output_shape in tags and name != "index"):
        raise UnsupportedGraphError(f"{node.target} returns an undeclared view, or a shape that depends on values")
    if name == "index" and any(
        get_example(index).dtype == torch.bool for index in node.all_input_nodes[1:] if "val" in index.meta
    ):
        raise UnsupportedGraphError("the shape of a masked tensor depends on the mask's values")
    if any(isinstance(x, Tensor) and x.is_complex() for x in results):
        raise UnsupportedGraphError(f"{node.target} returns complex numbers")
    if is_mutation(node):
        _, *others = node.target._schema.arguments  # type: ignore[union-attr]
        if find_root(node).op != "call_function" or any(other.is_write for other in others):
            raise UnsupportedGraphError(f"{node.target} mutates an input of the graph or an `out` argument")


def bind_view(node: Node) -> Callable[[Tensor], Any]:
    target: Any = torch.ops.aten.view.default if get_name(node) == "_unsafe_view" else node.target
    return lambda tensor: target(tensor, *node.args[1:], **node.kwargs)
