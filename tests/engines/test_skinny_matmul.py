import numpy as np
import pytest
import torch
from engine_helpers import assert_same_points, make_job, simulate_job

from saddlebench.engines.jit import llvm_builder
from saddlebench.engines.jit.skinny_matmul import is_skinny_matmul, multiply_by_shared_matrix, multiply_skinny_matrices
from saddlebench.engines.loops import operators


def create_integer_matrix(*shape):
    """Returns small integers, whose sums of products are exact in any order."""
    return torch.from_numpy(np.random.default_rng(shape).integers(-99, 99, shape).astype(float))


@pytest.mark.parametrize("width", [2, 4, 8])
@pytest.mark.parametrize(("vector_count", "inner", "outer"), [(2, 32, 33), (4, 64, 40), (7, 39, 46), (16, 37, 35)])
def test_every_layout_and_remainder_matches_torch_bmm(width, vector_count, inner, outer, monkeypatch):
    monkeypatch.setattr(llvm_builder, "get_vector_width", lambda: width)
    skinny = create_integer_matrix(3, vector_count, 2 * inner)[..., inner:]
    for matrix in (
        create_integer_matrix(3, inner, outer),
        create_integer_matrix(3, outer, inner).mT,
        create_integer_matrix(1, inner, outer).expand(3, -1, -1),
        create_integer_matrix(3, inner, 2 * outer)[..., ::2],
    ):
        for pair in ((skinny, matrix), (matrix.mT, skinny.mT)):
            assert is_skinny_matmul(*pair)
            torch.testing.assert_close(
                multiply_skinny_matrices(*pair), torch.bmm(*pair), rtol=0, atol=0, check_stride=True
            )


def test_other_precisions_and_devices_use_torch():
    skinny, matrix = create_integer_matrix(1, 4, 64), create_integer_matrix(1, 64, 64)
    assert not is_skinny_matmul(skinny.float(), matrix.float())
    assert not is_skinny_matmul(skinny.to("meta"), matrix.to("meta"))


@pytest.mark.parametrize("algorithm", ["local-adaseg", "mb-ump"])
def test_large_game_uses_skinny_matmul_and_agrees_with_eager(algorithm, monkeypatch):
    shapes = set()

    def record_call(pairs):
        shapes.add(tuple(right.shape[1:] for _, right in pairs))
        return multiply_by_shared_matrix(pairs)

    monkeypatch.setattr(operators, "multiply_by_shared_matrix", record_call)
    rng = np.random.default_rng(0)
    np.savez("game.npz", A=rng.normal(size=(45, 70)), b=rng.normal(size=45), c=rng.normal(size=70))
    job = make_job(algorithm, "bilinear[data=game.npz]", workers=3, local_steps=4, rounds=2)
    assert_same_points(simulate_job(job, "batched", beside=[1, 2])[0], simulate_job(job)[0])
    assert shapes == {((70, 45), (45, 70))}
