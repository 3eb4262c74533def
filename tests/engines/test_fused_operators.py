"""Compares each compiled operator with torch, with NaN, infinities, zeros and ties among the inputs."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.nn import functional

from saddlebench.contract.pytrees import tree_leaves
from saddlebench.engines.fused import lowering
from saddlebench.engines.fused.codegen import SimdLayout, compile_kernel
from saddlebench.engines.fused.program import KernelProgram, PhaseGraph
from saddlebench.engines.fused.scalar_graph import ScalarGraph
from saddlebench.engines.fused.symbolic_tensor import create_symbolic_tensor, list_node_ids
from saddlebench.engines.fused.tile import allocate_aligned_zeros
from saddlebench.engines.tracing import UnsupportedJobError

SIZE, LANES = 6, 2


def create_indices(y, limit=SIZE):
    return y.nan_to_num(0, 1, 2).abs().long() % limit


def to_matrix(x):
    return x.view(2, 3)


def project_onto_simplex(x):
    ordered = x.sort(descending=True).values
    thresholds = (ordered.cumsum(0) - 1) / torch.arange(1, SIZE + 1)
    return (x - thresholds.amax()).clamp(min=0)


def write_through_view(x, y):
    copy = x.clone()
    copy[1:4].mul_(y[:3])
    copy[0] = 2.5
    return copy, x


def create_unary_case(name):
    return lambda x, y: getattr(torch, name)(x)


def create_binary_case(name):
    return lambda x, y: (getattr(torch, name)(x, y), getattr(torch, name)(x, y[2]))


def create_reduction_case(name):
    reduce = getattr(torch, name)
    return lambda x, y: (
        reduce(x),
        tuple(tree_leaves([reduce(to_matrix(x), 0), reduce(to_matrix(y), -1, keepdim=True)])),
    )


UNARY = "sqrt rsqrt reciprocal floor ceil trunc round exp expm1 log log1p sin cos tanh neg abs sign isnan"
BINARY = "add sub mul div lt le gt ge eq ne maximum minimum pow remainder logical_and logical_or rsub"
REDUCTIONS = "sum mean prod any amax amin argmax argmin max min"
PRIMITIVES = {
    **{name: create_unary_case(name) for name in UNARY.split()},
    **{name: create_binary_case(name) for name in BINARY.split()},
    **{name: create_reduction_case(name) for name in REDUCTIONS.split()},
    "where": lambda x, y: (torch.where(x > y, x, y), torch.where(x < 0, 0.0, y)),
    "clamp": lambda x, y: (x.clamp(-1, 1), x.clamp(min=y), x.clamp(max=0.5), x.clamp(y, y.flip(0))),
    "logical_not": create_unary_case("logical_not"),
    "floor_divide": lambda x, y: (x // y, x // 2),
    "var": lambda x, y: (x.var(), x.std(), to_matrix(y).var(1, correction=0)),
    "dot": torch.dot,
    "mm": lambda x, y: to_matrix(x) @ to_matrix(y).T,
    "mv": lambda x, y: (to_matrix(x) @ y[:3], y[:2] @ to_matrix(x)),
    "bmm": lambda x, y: x.view(2, 1, 3) @ y.view(2, 3, 1),
    "cumsum": lambda x, y: (x.cumsum(0), to_matrix(y).cumsum(0), (x > 0).cumsum(-1)),
    "sort": lambda x, y: (
        x.sort(stable=True),
        y.sort(descending=True, stable=True),
        to_matrix(x).sort(dim=0, stable=True),
    ),
    "index": lambda x, y: (
        x[create_indices(y)],
        x[-1 - create_indices(y)],
        to_matrix(x)[:, create_indices(y, 3)],
        x[[4, 0]],
    ),
    "index_select": lambda x, y: to_matrix(x).index_select(0, create_indices(y, 2)),
    "gather": lambda x, y: to_matrix(x).gather(1, to_matrix(create_indices(y, 3))),
    "scatter": lambda x, y: (
        x.scatter(0, y.argsort(stable=True)[:3], y),
        to_matrix(x).scatter(1, create_indices(y, 3)[:2, None], 7),
    ),
}
COMPOSITES = {
    "constant powers": lambda x, y: [x**p for p in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)] + [2**x],
    "constant tensor powers": lambda x, y: [x ** torch.tensor(p, dtype=torch.float64) for p in (0.5, -0.5, 2)],
    "alpha": lambda x, y: (torch.add(x, y, alpha=2), torch.sub(x, y, alpha=0.5), 1 - x, 2 / x),
    "booleans": lambda x, y: (
        (x > 0) & (y > 0),
        (x > 0) | ~(y > 0),
        (x > 0) + (y > 0),
        (x > 0).sum(),
        x.bool(),
    ),
    "all": lambda x, y: ((x > y).all(), x.isfinite(), x.isinf(), x[:1].any()),
    "data movement": lambda x, y: (
        torch.cat([x, torch.ones(2), y > 0]),
        torch.stack([x, y], 1),
        x.roll(2),
        y.repeat(2),
    ),
    "fills": lambda x, y: (torch.zeros_like(x) + y, x.new_ones(2), x.masked_fill(y > 0, 3), x.nan_to_num()),
    "in place": write_through_view,
    "activations": lambda x, y: (
        x.relu(),
        x.sigmoid(),
        functional.softplus(x),
        functional.leaky_relu(x, 0.2),
    ),
    "softmax": lambda x, y: (x.softmax(0), x.log_softmax(0), x.logsumexp(0)),
    "norms": lambda x, y: (x.norm(), x.norm(p=1), torch.linalg.vector_norm(to_matrix(x), math.inf, dim=1)),
    "products": lambda x, y: (torch.outer(x, y), torch.addcmul(x, x, y, value=2), torch.einsum("i,i", x, y)),
    "looped products": lambda x, y: (
        x[0].expand(13, 12) @ y.repeat(2),
        x.repeat(2).view(3, 4) @ y[1:5, None].expand(4, 40),
        y.expand(30, 6) @ torch.stack([x, x * 2], 1),
    ),
    "ball": lambda x, y: x / x.norm().clamp(min=1),
    "simplex": lambda x, y: project_onto_simplex(x),
    "autograd": lambda x, y: torch.func.grad(lambda u: (u.sin() * y).sum() + u[1:].square().sum())(x),
}
CASES = PRIMITIVES | COMPOSITES


@cache
def compile_case(name):
    graph, template = ScalarGraph(), torch.zeros(2, SIZE, dtype=torch.float64)
    inputs = create_symbolic_tensor(
        graph, [graph.add_node("common", detail=(slot,)) for slot in range(2 * SIZE)], template
    )
    outputs = tree_leaves(CASES[name](*inputs))
    stores = tuple(enumerate(list_node_ids(graph, outputs)))
    empty_phase = PhaseGraph((), ())
    program = KernelProgram(
        tuple(graph.nodes), PhaseGraph((), stores), empty_phase, empty_phase, (), (), range(0), len(stores)
    )
    return compile_kernel(program, SimdLayout(LANES, 1)), [(o.shape, o.dtype) for o in outputs], len(stores)


numbers = st.sampled_from([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5])
# Eighths sum exactly in any order, so a comparison can be strict.
numbers |= st.integers(-80, 80).map(lambda n: n / 8)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=40)
@given(inputs=arrays(float, (2 * SIZE, LANES), elements=numbers))
@example(inputs=np.random.default_rng(0).normal(size=(2 * SIZE, LANES)))
@example(inputs=np.random.default_rng(0).integers(-1, 2, size=(2 * SIZE, LANES)).astype(float))
@pytest.mark.slow
def test_operator_equals_torch(name, inputs):
    kernel, signature, slots = compile_case(name)
    common, outputs = allocate_aligned_zeros(2 * SIZE, LANES), allocate_aligned_zeros(slots, LANES)
    common[:] = inputs
    kernel.run_init(common.ctypes.data, outputs.ctypes.data, 0, 0, 1, 0, 0, 0)
    for lane in range(LANES):
        expected = tree_leaves(CASES[name](*torch.tensor(inputs[:, lane]).view(2, SIZE)))
        assert signature == [(output.shape, output.dtype) for output in expected]
        flat = torch.cat([output.double().flatten() for output in expected])
        np.testing.assert_allclose(outputs[:, lane], flat, rtol=1e-13, atol=1e-15)


def test_every_primitive_has_case():
    assert lowering.ELEMENTWISE.keys() | lowering.STRUCTURED.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize("size", range(1, 12))
def test_sorting_network_sorts_every_sequence_of_zeros_and_ones(size):
    rows = (np.arange(2**size)[:, None] >> np.arange(size)) & 1
    for i, j in lowering.list_comparators(size):
        rows[:, [i, j]] = np.sort(rows[:, [i, j]])
    assert (np.diff(rows) >= 0).all()


@pytest.mark.parametrize(
    "operation",
    [
        bool,
        float,
        np.asarray,
        torch.Tensor.tolist,
        torch.rand_like,
        torch.Tensor.float,
        lambda x: torch.tensor([x, x]),
        lambda x: torch.zeros(()).add_(x),
        lambda x: x[None][x[None] > 0],
        lambda x: torch.div(x, 2, rounding_mode="floor"),
    ],
)
def test_rejects_unsupported_operator(operation):
    graph = ScalarGraph()
    with pytest.raises((UnsupportedJobError, RuntimeError, TypeError)):
        operation(create_symbolic_tensor(graph, [graph.add_node("step")], torch.zeros((), dtype=torch.float64)))
