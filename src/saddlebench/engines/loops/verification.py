"""Compiles a graph only if the result agrees with torch's replay of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from saddlebench.engines.loops.compiled_graph import CompiledGraph

_TOLERANCES = {torch.float64: (1e-9, 1e-13), torch.float32: (1e-2, 1e-5)}
"""Relative to an output's change, and to its norm. Adam turns a gradient that is only rounding error into a step."""


def compile_verified_graph(traced: GraphModule, trials: Sequence[Sequence[Tensor]]) -> CompiledGraph | None:
    """Returns None if the graph cannot be compiled, or if its results differ on one of the argument lists `trials`."""
    traced.graph.eliminate_dead_code()
    try:
        compiled = CompiledGraph(traced)
        with torch.inference_mode():
            agrees = all(_are_close(compiled(*inputs), traced.forward(*inputs), inputs) for inputs in trials)
    except Exception:  # A trial may be a state that the run never reaches, so its error must not fail the job.
        return None
    return compiled if agrees else None


def _are_close(actual: Sequence[Tensor], expected: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """An output's change is its distance from the nearest input or from 0, so a small step cannot hide an error."""
    change_tolerance, norm_tolerance = max(_TOLERANCES.get(tensor.dtype, (0.0, 0.0)) for tensor in expected)
    for first, second in zip(actual, expected, strict=True):
        if not torch.equal(first.isfinite(), second.isfinite()):
            return False
        norm = _compute_distance(second, torch.zeros(()))
        change = min([norm, *(_compute_distance(second, each) for each in inputs if each.shape == second.shape)])
        if _compute_distance(first, second) > change_tolerance * change + norm_tolerance * (norm + change_tolerance):
            return False
    return True


def _compute_distance(first: Tensor, second: Tensor) -> float:
    """Ignores the elements that are not finite."""
    return float((first.double() - second.double()).nan_to_num(0, 0, 0).norm())
