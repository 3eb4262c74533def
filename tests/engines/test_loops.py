"""The loop compiler against torch, without the run-time verification that would hide a difference."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_helpers import make_job
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from saddlebench.engines.batched import BatchedSimulation
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.engines.fx_passes import trace_graph
from saddlebench.engines.loops import elementwise
from saddlebench.engines.loops.compiled_graph import CompiledGraph
from saddlebench.engines.loops.nodes import UnsupportedGraphError
from saddlebench.engines.loops.schedule import Loop
from saddlebench.engines.loops.verification import compile_verified_graph

aten = torch.ops.aten
SPECIAL_VALUES = [0.0, -0.0, 0.25, 0.5, 1.0, -1.0, 3.0, -7.5, math.inf, -math.inf, math.nan]


def create_comparison_case(name):
    return lambda a, b: [getattr(a, name)(b), getattr(a, name)(0.5)]


ELEMENTWISE = {
    "add": lambda a, b: [a + b, torch.add(a, b, alpha=4), torch.add(a, 3, alpha=2)],
    "sub": lambda a, b: [a - b, torch.sub(a, b, alpha=4), a - 0.1],
    "rsub": lambda a, b: [2 - a, torch.rsub(a, b, alpha=2)],
    "mul": lambda a, b: [a * b, a * 0.1, a * (b > 0), a * b.double()],
    "div": lambda a, b: [a / b, a / 3],
    "neg": lambda a, b: [-a],
    "abs": lambda a, b: [a.abs()],
    "sqrt": lambda a, b: [a.sqrt()],
    "rsqrt": lambda a, b: [a.rsqrt()],
    "reciprocal": lambda a, b: [a.reciprocal()],
    "pow": lambda a, b: [a**exponent for exponent in (1, 2, 3, 0.5, -0.5, -1, -2)],
    "maximum": lambda a, b: [torch.maximum(a, b)],
    "minimum": lambda a, b: [torch.minimum(a, b)],
    "clamp": lambda a, b: [a.clamp(-1, 0.5), a.clamp(1, -1), a.clamp(max=b), a.clamp(-b, b)],
    "clamp_min": lambda a, b: [a.clamp_min(0.3)],
    "clamp_max": lambda a, b: [a.clamp_max(b)],
    "relu": lambda a, b: [a.relu()],
    "leaky_relu": lambda a, b: [functional.leaky_relu(a), functional.leaky_relu(a, 0.2)],
    "leaky_relu_backward": lambda a, b: [aten.leaky_relu_backward(a, b, -1.0, False)],
    "threshold_backward": lambda a, b: [aten.threshold_backward(a, b, 0.25)],
    "tanh_backward": lambda a, b: [aten.tanh_backward(a, b)],
    "lerp": lambda a, b: [torch.lerp(a, b, b.clamp(-2, 2)), torch.lerp(a.clamp(-9, 9), b.clamp(-9, 9), a.clamp(0, 1))],
    "where": lambda a, b: [torch.where(a > b, a, b), torch.where(a > 0, 1.0, b)],
    "masked_fill": lambda a, b: [a.masked_fill(b == 0, 2.0)],
    **{name: create_comparison_case(name) for name in elementwise.COMPARISONS},
}


def add_in_place_to_slice(a, b):
    result = a * 2
    before = result + b
    result[:, ::2].add_(b[:, ::2])
    return before * result


def overwrite_with_torch(a, b):
    result = a.clone()
    before = result.clone()
    result[0].copy_(b[-1])
    return result - 3 * before


MATRIX_OPERATIONS = [
    lambda a, b: a + 2 * b,
    lambda a, b: a * b.clamp(-1, 1),
    lambda a, b: a.t().contiguous().t() - b,
    lambda a, b: (a + b).t().reshape(a.shape),
    lambda a, b: (a * b[:1]).view(a.shape) + 1,
    lambda a, b: a - b.mean(0),
    lambda a, b: a + b.sum(1, keepdim=True) / 100,
    lambda a, b: a / (1 + b.norm()),
    lambda a, b: a * torch.linalg.vector_norm(b, dim=-1)[:, None].clamp(max=1),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1] + 1], dim=1),
    lambda a, b: torch.stack([a, -b], dim=-1).sum(-1),
    lambda a, b: functional.pad(a[:, :-1], (1, 0), value=2.0) + b,
    lambda a, b: aten.select_backward(a[0], b.shape, 0, -1) + b,
    lambda a, b: aten.slice_backward(a[:, ::2], b.shape, 1, 0, 2**62, 2) + b,
    lambda a, b: (a[None] @ b.t()[None].clamp(-1, 1) @ a[None].clamp(-1, 1))[0] / a.numel(),
    lambda a, b: torch.bmm(a[:, :, None], b[:, None, :1])[..., 0],
    lambda a, b: a + torch.full_like(b, 3) * torch.ones_like(a) + a.new_zeros(a.shape),
    lambda a, b: a[torch.arange(-1, len(a) - 1)] + b.tanh(),
    lambda a, b: a.sort(1).values + b.cumsum(0) / 50,
    add_in_place_to_slice,
    overwrite_with_torch,
]


def compile_function(function, *examples):
    return CompiledGraph(trace_graph(function, examples))


def create_random_tensors(count, shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for _ in range(count)]


def test_every_elementwise_rule_has_a_case():
    assert ELEMENTWISE.keys() == elementwise.FLOAT_RULES.keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operator_matches_torch_on_special_values(name, dtype):
    values = torch.tensor(SPECIAL_VALUES, dtype=dtype)
    a, b = (tensor.contiguous() for tensor in torch.meshgrid(values, values, indexing="ij"))
    compiled = compile_function(ELEMENTWISE[name], a, b)
    assert all(isinstance(step, Loop) for step in compiled.steps)
    torch.testing.assert_close(compiled(a, b), ELEMENTWISE[name](a, b), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    st.tuples(st.sampled_from([1, 2, 5, 37]), st.sampled_from([2, 3, 8, 33, 70])),
    st.lists(
        st.tuples(st.sampled_from(MATRIX_OPERATIONS), st.integers(1, 3), st.integers(1, 4)), min_size=3, max_size=9
    ),
)
def test_random_program_matches_torch(shape, instructions):
    def run_program(*inputs):
        values = [*inputs]
        for operation, first, second in instructions:
            values.append(operation(values[-first].contiguous(), values[-second]))
        return values[-1::-3]

    compiled = compile_function(run_program, *create_random_tensors(4, shape))
    inputs, unchanged = create_random_tensors(4, shape, seed=1), create_random_tensors(4, shape, seed=1)
    outputs = compiled(*inputs)
    compiled(*create_random_tensors(4, shape, seed=2))  # It must not overwrite the earlier outputs.
    torch.testing.assert_close(outputs, run_program(*inputs), rtol=1e-11, atol=1e-11)
    torch.testing.assert_close(inputs, unchanged, rtol=0, atol=0)


def test_updates_of_one_shape_share_a_loop_without_temporaries():
    def update_moments(z, first, second, gradient):
        scaled = gradient / 2
        first, second = first + scaled, second + scaled.square()
        return [z - first / second.abs().sqrt(), first, second]

    compiled = compile_function(update_moments, *create_random_tensors(4, (3, 20)))
    assert (len(compiled.steps), len(compiled.temporaries)) == (1, 1)


def test_input_with_other_strides_or_an_offset_is_read_correctly():
    compiled = compile_function(lambda a: [a[1:] * 2, a.cumsum(0)], *create_random_tensors(1, (4, 4)))
    (large,) = create_random_tensors(1, (8, 4), seed=1)
    for tensor in (large[4:], large[::2], large[:4].t()):
        torch.testing.assert_close(compiled(tensor), [tensor[1:] * 2, tensor.cumsum(0)])
    with pytest.raises(ValueError, match=r"shape \(4, 4\)"):
        compiled(large)


def test_threads_have_separate_workspaces():
    def center_rows(a):
        return [(a - a.mean(1, keepdim=True)).tanh() + 1]

    inputs = create_random_tensors(40, (200, 200))
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(compile_function(center_rows, inputs[0]), inputs))
    torch.testing.assert_close(outputs, list(map(center_rows, inputs)))


def test_index_out_of_range_raises():
    table = torch.ones(3, 2)
    with pytest.raises(IndexError, match="out of bounds"):
        compile_function(lambda a, rows: [a[rows]], table, torch.tensor([0]))(table, torch.tensor([3]))


def test_long_float32_sum_keeps_its_precision():
    terms = torch.full((10**6, 8), 0.1)
    (means,) = compile_function(lambda a: [a.mean(0)], terms)(terms)
    torch.testing.assert_close(means, terms[0], rtol=1e-6, atol=0)


def test_error_in_a_trial_selects_replay():
    examples = [torch.ones(1), torch.tensor([0])]
    traced = trace_graph(lambda table, index: [table.gather(0, index)], examples)
    assert compile_verified_graph(traced, [examples, [torch.ones(1), torch.tensor([1])]]) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda a: [a.add_(1)],
        lambda a: [(a + 1).as_strided((2,), (3,))],
        lambda a: [(a + 1).t_()],
        lambda a: [torch.fft.rfft(a).real * 2],
        lambda a: [a[a > 0].sum()],
        lambda a: [a.nonzero()],
        lambda a: [(a + 1).unsafe_chunk(2, 1)[0].add_(1)],
    ],
)
def test_unsupported_graph_is_declined(function):
    with pytest.raises(UnsupportedGraphError):
        compile_function(function, torch.ones(2, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wrong_sign_of_a_small_step_is_rejected(dtype, monkeypatch):
    def take_step(z, gradient):
        return [z - 1e-4 * gradient]

    examples = [tensor.to(dtype) for tensor in create_random_tensors(2, (3, 5))]
    assert compile_verified_graph(trace_graph(take_step, examples), [examples])
    monkeypatch.setitem(elementwise.FLOAT_RULES, "sub", elementwise.FLOAT_RULES["add"])
    assert compile_verified_graph(trace_graph(take_step, examples), [examples]) is None


@pytest.mark.slow
@pytest.mark.parametrize("task", ["wgan", "fair-classification", "auc", "matrix-game"])
def test_batched_engine_compiles_the_step(task):
    job = make_job("local-adam", task)
    (tile,) = BatchedSimulation(job, [0], measure_phase_costs(job)).tiles
    assert isinstance(tile.graphs["step"], CompiledGraph)
